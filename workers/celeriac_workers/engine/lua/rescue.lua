-- The rescuer: fires timers, takes jobs back from dead workers, and re-sends lost messages.

local SWEEP_EVERY = 400
local SILENCE = 30000  -- without a heartbeat, while still connected
local DOUBT = 2000     -- how long a holder must look dead before it is
local UNCLAIMED = 2500 -- before an empty queue means that a message is lost
local OVERTAKEN = 10000 -- a message is lost too if one sent this much later was claimed
local BATCH = 1000

-- A holder that a full Redis does not let subscribe is judged by its heartbeat alone.
local function connected(id)
  return holders.get(id).deaf or call('PUBSUB', 'NUMSUB', prefix .. 'holder:' .. id)[2] > 0
end

local function lose_claim(holder, token)
  local job = holders.release({holder = holder, token = token})
  if job then jobs.lose(job) end
end

-- With `args.tokens`, also reconcile: a failover can leave Redis and the holder with different claims.
function ops.beat(args)
  local holder = save(holders.get(args.holder))
  local unheard = holder.doubted and holder.doubted < now and not connected(args.holder)
  holder.beat, holder.doubted, holder.about, holder.deaf = now, nil, args.about, args.deaf or nil
  if not args.tokens then return {unheard = unheard} end
  for _, token in ipairs(call('HKEYS', holders.claims(args.holder))) do
    -- A beat that is sent again knows nothing of the claims that followed it.
    local known = tonumber(token:match('%d+$')) <= args.serial
    if known and not args.tokens[token] then lose_claim(args.holder, token) end
  end
  local stale = {}
  for token, id in pairs(args.tokens) do
    if not jobs.claimed({job = id, token = token}) then stale[#stale + 1] = token end
  end
  return {stale = listed(stale), unheard = unheard}
end

function ops.retire(args)
  for _, token in ipairs(call('HKEYS', holders.claims(args.holder))) do lose_claim(args.holder, token) end
  forget(holders.get(args.holder))
end

-- A killed process drops its subscription at once, while a busy one keeps it. Doubts from
-- before a gap in the sweeps start over, because in an outage nobody could answer.
local function check_holder(id, after_gap)
  local holder = holders.get(id)
  if connected(id) and now - holder.beat < SILENCE then return end
  if after_gap or not holder.doubted then
    save(holder).doubted = now
  elseif now - holder.doubted >= DOUBT then
    ops.retire({holder = id})
  end
end

local function resend(queue, sent_before)
  for _, id in ipairs(call('ZRANGE', prefix .. 'sent:' .. queue, 0, sent_before, 'BYSCORE', 'LIMIT', 0, BATCH)) do
    jobs.nudge(jobs.get(id))
  end
end

-- Returns the queues whose depth the caller should ask its broker about.
local function sweep(args)
  local rescuer = read('meta', 'rescuer') or adopt('meta', 'rescuer', {swept = 0})
  if now - rescuer.swept < SWEEP_EVERY then return end
  local after_gap = now - rescuer.swept > DOUBT
  save(rescuer).swept = now
  for _, id in ipairs(call('HKEYS', prefix .. 'holders')) do check_holder(id, after_gap) end

  local overdue = {}
  for _, name in ipairs(call('HKEYS', prefix .. 'queues')) do
    resend(name, jobs.queue(name).taken - OVERTAKEN)
    if call('ZCOUNT', prefix .. 'sent:' .. name, 0, now - UNCLAIMED) > 0 then overdue[#overdue + 1] = name end
  end
  hooks.sweep(args)
  return listed(overdue)
end

function ops.rescue(args)
  for _, timer in ipairs(call('ZRANGE', prefix .. 'timers', 0, now, 'BYSCORE', 'LIMIT', 0, BATCH)) do
    call('ZREM', prefix .. 'timers', timer)
    local kind, name = timer:match('^(%a+)|(.*)$')
    if kind == 'job' then jobs.on_timer(jobs.get(name)) else limits.on_timer(name) end
  end
  local overdue = sweep(args)
  local due = call('ZRANGE', prefix .. 'timers', 0, 0, 'WITHSCORES')[2]
  return {overdue = overdue, next_timer = due and (due - now) / 1000}
end

-- The broker says that this queue is empty.
function ops.resend(args)
  resend(args.queue, now - UNCLAIMED)
end

-- What each live worker process says of itself.
function ops.fleet()
  for _, id in ipairs(call('HKEYS', prefix .. 'holders')) do
    local holder = holders.get(id)
    if holder.about and connected(id) and now - holder.beat < SILENCE then attach(cjson.encode(holder.about)) end
  end
end
