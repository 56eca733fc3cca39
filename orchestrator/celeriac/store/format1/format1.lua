-- The steps of the migration that touch release 0.1's keys. Those are under another prefix,
-- `args.prefix`, and outside the transaction: each write here is harmless to lose and to repeat.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local keys = require('keys')
local notify = require('notify')
local runs = require('runs')

local format1 = ...
local now = clock.now

local LEASE = 10000
local SILENCE, RECONNECTING = 30000, 3000
local locked_out

local function old_doc(args, key, field)
  local raw = redis.pcall('HGET', args.prefix .. key, field)  -- A cluster refuses, and never held format 1.
  return type(raw) == 'string' and cjson.decode(raw) or nil
end

local function live_workers(args)
  local names = {}
  for _, id in ipairs(redis.call('HKEYS', args.prefix .. 'holders')) do
    local worker = old_doc(args, 'holders', id)
    local subscribed = worker.deaf or redis.call('PUBSUB', 'NUMSUB', args.prefix .. 'holder:' .. id)[2] > 0
    if now - worker.beat < (subscribed and SILENCE or RECONNECTING) then
      names[#names + 1] = worker.about and worker.about.worker or id
    end
  end
  return db.listed(names)
end

-- 0.1 checks the format only when it connects. For a process that is connected already, keys that
-- its workers and its starts need are given the wrong type, so that those fail before they write.
local function lock_out(args)
  if locked_out then return end  -- By another op of this batch.
  locked_out = true
  for _, id in ipairs(redis.call('HKEYS', args.prefix .. 'holders')) do
    db.afterwards('UNLINK', args.prefix .. 'claims:' .. id)
  end
  db.afterwards('RENAME', args.prefix .. 'specs', args.prefix .. 'fenced_specs')
  for _, key in ipairs({'holders', 'timers', 'specs', 'ended'}) do
    db.afterwards('SET', args.prefix .. key, 'format ' .. args.format)
  end
end

local function renew(args, lease)
  lease.owner, lease.ends = args.owner, now + LEASE
  db.afterwards('HSET', args.prefix .. 'meta', 'migration', cjson.encode(lease))
end

function format1.check(args)
  local server, lease = old_doc(args, 'meta', 'server'), old_doc(args, 'meta', 'migration')
  if server and server.format > args.format then return db.refuse('format', tostring(server.format)) end
  if server and server.format == 1 then
    local workers = live_workers(args)
    if workers then return {state = 'old_workers', workers = workers} end
    local current = keys.meta():doc('server')
    local restarted = server.id and current.run_id and server.id ~= current.run_id and not args.promoted
    lease = {ends = 0, rolled_back = restarted and not (server.durable and current.durable) or false}
    lock_out(args)
  end
  if not server or server.format == 1 then
    db.afterwards('HSET', args.prefix .. 'meta', 'server', cjson.encode({format = args.format}))
  end
  if not lease then return {state = 'done'} end
  if lease.ends > now and lease.owner ~= args.owner then return {state = 'under_way'} end
  renew(args, lease)
  return {state = 'ours', rolled_back = lease.rolled_back}
end

local function leased(act)
  return function(args)
    local lease = old_doc(args, 'meta', 'migration')
    if not lease or lease.owner ~= args.owner then return db.refuse('taken_over') end
    renew(args, lease)
    act(args)
  end
end

-- All that 0.1's callers do to a run begins by reading this key.
format1.fence = leased(function(args)
  for _, id in ipairs(args.ids) do
    db.afterwards('RENAMENX', args.prefix .. 'run:' .. id, args.prefix .. 'fenced:' .. id)
  end
  db.spend(#args.ids / 2)
end)

-- What a rate has let through still counts. All else of a limit is worked out anew.
format1.keep_rate = leased(function(args)
  local old = old_doc(args, 'gates', args.name)
  if not (old and old.rate) then return end
  db.afterwards('RENAME', args.prefix .. 'starts:' .. args.name, keys.starts(args.name).name)
  keys.limits():put(args.name, {places = 0, concurrency = old.concurrency, rate = old.rate, period = old.period})
  chores.add_at(now, 'limits', args.name)
end)

format1.keep_notice = leased(function(args)
  local round = old_doc(args, 'round:' .. args.round, 'round')
  local run = round and round.disposable and runs.get(round.scope)
  local notice = run and old_doc(args, 'data:' .. args.round, 'in:0')
  if notice then notify.send(run, notice.status) end
  db.afterwards('UNLINK', args.prefix .. 'round:' .. args.round, args.prefix .. 'data:' .. args.round)
end)

format1.remove = leased(function(args)
  for _, key in ipairs(args.keys) do db.afterwards('UNLINK', args.prefix .. key) end
  for _, id in ipairs(args.ids) do db.afterwards('ZREM', args.prefix .. 'ids', id) end
  db.spend(#args.keys / 2)
end)

format1.finish = leased(function(args)
  db.afterwards('RENAME', args.prefix .. 'metrics', keys.metrics().name)
  db.afterwards('HDEL', args.prefix .. 'meta', 'migration')
end)

-- While 0.1's workers hold the migration up, new runs are accepted. Says whose the id is, if 0.1 has
-- it, and otherwise keeps 0.1 from using it.
function format1.reserve_id(args)
  local old = old_doc(args, 'fenced:' .. args.id, 'run') or old_doc(args, 'run:' .. args.id, 'run')
  if old and old.agent then
    return {agent = old.agent}, {context = redis.call('GET', args.prefix .. 'shared:' .. args.id) or nil}
  end
  db.afterwards('HSET', args.prefix .. 'run:' .. args.id, 'run', '{}')
end
