-- One transaction. Keys are opened as hash.lua, sorted.lua or list.lua, which read through to Redis
-- and keep their changes here until `prepare`. Redis cannot undo a write, so all that can fail is
-- done before the first one.

local db = ...
db.prefix = KEYS[1]:sub(1, -#'meta' - 1)

-- A step's size is counted in documents. This many take Redis about 15 ms.
local STEP = 1000
local BYTES_PER_DOCUMENT = 8000

local opened, afterwards, spent = {}, {}, 0

function db.track(key)
  opened[#opened + 1] = key
  spent = spent + 0.5
  return key
end

function db.spend(documents, bytes)
  spent = spent + documents + (bytes or 0) / BYTES_PER_DOCUMENT
end

function db.spent()
  return spent
end

function db.is_full()
  return spent >= STEP
end

-- Chores get a little more, so that a full batch still moves them on.
function db.is_overfull()
  return spent >= STEP * 1.25
end

-- For what may be lost without harm: notices, messages and metrics. Returns the command.
function db.afterwards(...)
  afterwards[#afterwards + 1] = {...}
  return afterwards[#afterwards]
end

function db.publish(channel, message)
  db.afterwards('PUBLISH', db.prefix .. channel, message)
end

-- An op's answer when it does not apply.
function db.refuse(why, detail)
  return {refused = why, detail = detail}
end

-- cjson writes an empty table as an object, so an empty list travels as nothing.
function db.listed(items)
  return items[1] and items or nil
end

-- Add named blobs to a reply's. Returns their names and counts, as main.lua describes them.
function db.lay_out(named, blobs)
  local names = {}
  for name, given in pairs(named) do
    local many = type(given) == 'table'
    names[#names + 1], names[#names + 2] = name, many and #given or -1
    if many then
      for i = 1, #given do blobs[#blobs + 1] = given[i] end
    else
      blobs[#blobs + 1] = given
    end
  end
  return names[1] and names or nil
end

-- Returns the function that writes.
function db.prepare()
  local writes = {}
  for _, key in ipairs(opened) do
    local before = #writes
    if key.deleted then writes[#writes + 1] = {'UNLINK', key.name, {}} end
    key:list_writes(writes)
    if #writes > before and not (key.read or key.deleted) then
      local found = redis.call('TYPE', key.name).ok
      if found ~= 'none' and found ~= key.type then error(key.name .. ' holds a ' .. found) end
    end
  end
  return function()
    for _, write in ipairs(writes) do
      -- Lua's stack holds about 8,000 arguments. The step is even, so pairs stay together.
      local values = write[3]
      for first = 1, math.max(#values, 1), 2000 do
        redis.call(write[1], write[2], unpack(values, first, math.min(first + 1999, #values)))
      end
    end
    for _, command in ipairs(afterwards) do redis.pcall(unpack(command)) end
  end
end
