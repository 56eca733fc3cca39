-- The files in this folder and the orchestrator's are joined into one script. A call runs a
-- batch of `ops`, and each op is one guarded change of state that is harmless to repeat.
-- Documents are JSON, read once per call and written back together at its end.
--
-- Keys, all under the app's prefix; none has an expiry:
--   meta                   hash  format version, the server last seen, the rescuer's clock
--   round:ID               hash  'round', and one document per job ('0', '1', ..., 'body')
--   data:ID                hash  the round's bytes: in:N, out:N, media:N, trace:N
--   backlog:ID:QUEUE       zset  members that wait for room in the round's window
--   sent:QUEUE             zset  unclaimed job -> when its message went out
--   queues                 hash  queue -> when its newest claimed message went out; its backlogs' size
--   holders                hash  worker process -> its last heartbeat
--   claims:HOLDER          hash  token -> the job and the limits that it holds
--   timers                 zset  'job|ID' or 'gate|NAME' -> when it is due
--   line:KEY               list  jobs that share a key, oldest first
--   gates                  hash  limit -> its settings and how much of it is taken
--   gate:NAME, starts:NAME zset  jobs that wait at a limit; its recent starts
--   shared:SCOPE           text  data that every job of a scope receives

local prefix = ARGV[1]
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local ops, jobs, rounds, limits, holders, timers = {}, {}, {}, {}, {}, {}

-- The engine knows jobs only by name. The layer above fills these in:
--   admit(job)         false to refuse a claim, having moved the job elsewhere
--   brief(job, grant)  add to what a claim returns
--   moved(job)         a job changed state
--   rolled_back()      Redis restarted and may have lost writes
--   sweep(args)        upkeep, on the rescuer's clock
--   flush()            the batch is over
local hooks = {}

local nudges = {}  -- messages for the caller to publish
local blobs        -- bytes that the running op returns beside its JSON
local loaded, unsaved, forgotten = {}, {}, {}

-- `about` holds facts that follow from where a document lives, so they are not stored in it.
local function adopt(key, field, doc, about)
  about = about or {}
  about._key, about._field = prefix .. key, field
  loaded[key .. '\n' .. field] = doc
  return setmetatable(doc, {__index = about})
end

local function read(key, field, about)
  local doc = loaded[key .. '\n' .. field]
  if doc ~= nil then return doc or nil end
  local raw = call('HGET', prefix .. key, field)
  return raw and adopt(key, field, cjson.decode(raw), about) or nil
end

-- `find`, remembered for the length of this call: most ops ask for the same few documents.
local function remembered(find)
  local known = {}
  return function(id)
    local doc = known[id]
    if not doc or forgotten[doc] then
      doc = find(id)
      known[id] = doc
    end
    return doc
  end
end

local function save(doc)
  unsaved[doc] = true
  return doc
end

local function forget(doc)
  unsaved[doc], forgotten[doc] = nil, true
  loaded[doc._key:sub(#prefix + 1) .. '\n' .. doc._field] = false
  call('HDEL', doc._key, doc._field)
end

-- Lua's stack holds about 8,000 arguments. The step is even, so pairs stay together.
local function call_in_parts(command, key, values)
  for first = 1, #values, 2000 do
    call(command, key, unpack(values, first, math.min(first + 1999, #values)))
  end
end

local function append(lists, name, ...)
  local list = lists[name] or {}
  lists[name] = list
  for i = 1, select('#', ...) do list[#list + 1] = (select(i, ...)) end
end

local function write_documents()
  local by_key = {}
  for doc in pairs(unsaved) do append(by_key, doc._key, doc._field, cjson.encode(doc)) end
  for key, fields in pairs(by_key) do call_in_parts('HSET', key, fields) end
  unsaved = {}
end

-- Return bytes without escaping them into JSON; gives their position in the reply.
local function attach(bytes)
  blobs[#blobs + 1] = bytes or ''
  return #blobs - 2
end

-- cjson writes an empty table as an object, so an empty list travels as nothing.
local function listed(items)
  return #items > 0 and items or nil
end

local function refuse(why, detail)
  return {refused = why, detail = detail}
end
