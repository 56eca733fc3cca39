-- Runs, on top of the engine. A run is a scope with a chain of rounds: each reply opens one, whose
-- members are its calls and whose body is the next turn. `run.round` is the newest.
--
--   run:ID              hash  'run', and a mark for each request that steered it
--   data:ID             hash  also the round's 'plan' and, after a final reply, its 'answer'
--   log:ID              list  the conversation, append-only
--   inbox:ID            list  messages that wait for the next turn
--   events:ID           list  an event's id is its position, from 1
--   rounds:ID           list  round ids; a round's position is its turn
--   children:ID         list  sub-agent runs
--   specs, spec_users   hash  digest -> frozen system prompt and tools; how many runs use them
--   index:AGENT:STATUS  zset  runs by start, those that need a person on top ('*' is any)
--   ids, ended          zset  all ids, for prefixes; ended top-level runs by when they ended
--   metrics             hash  counters
--   warming:DIGEST      text  the sub-agent that is filling the prompt cache; a hint, and expires

local runs = {}
local ENDED = {done = true, failed = true, cancelled = true}
local NEEDS_PERSON = 4e15  -- above any start time in microseconds
local emitted, touched, counted = {}, {}, {}

runs.get = remembered(function(id)
  return read('run:' .. id, 'run', {id = id})
end)

function runs.of(job)
  local round = rounds.get(job.round)
  return round and not round.disposable and runs.get(round.scope) or nil
end

function runs.emit(run, event)
  event.at = now
  append(emitted, run.id, cjson.encode(event))
  touched[run] = true
end

function runs.count(name, amount)
  counted[name] = (counted[name] or 0) + amount
end

function runs.unindex(run)
  for _, agent in ipairs({'*', run.agent}) do
    call('ZREM', prefix .. 'index:' .. agent .. ':' .. run.status, run.id)
  end
end

function runs.index(run, statuses)
  local score = tonumber(run.order) + (run.asks and NEEDS_PERSON or 0)
  for _, agent in ipairs({'*', run.agent}) do
    for _, status in ipairs(statuses) do call('ZADD', prefix .. 'index:' .. agent .. ':' .. status, score, run.id) end
  end
end

-- The call in the parent run that waits for this one.
function runs.caller(run)
  local job = run.parent and jobs.get(run.call)
  return job and job.why == 'agent' and job or nil
end

-- Calling the agent's signature is a job as well, so it survives a crash.
local function notify(run)
  run.notices = (run.notices or 0) + 1
  local round = rounds.open(run.round .. 'n' .. run.notices, run.id)
  round.disposable = true
  local member = {index = 0, name = 'celeriac.notify', queue = run.queue, safe = true, retries = 100}
  rounds.add(round, {member}, {cjson.encode({signature = run.notify, status = run.status})})
end

local function tell_parent(run)
  local job = runs.caller(run)
  if not job then return end
  local round, stalled = save(rounds.get(job.round)), run.status == 'paused' or nil
  round.stalled = (round.stalled or 0) + (stalled and 1 or 0) - (job.stalled and 1 or 0)
  if stalled then round.stall = 'Sub-agent ' .. run.id .. ' is paused: ' .. run.reason end
  save(job).stalled = stalled
  jobs.mark(job, run.status ~= 'running', run.asks)
  touched[runs.get(run.parent)] = true
end

function runs.set_status(run, status, reason, asks)
  asks = asks or nil
  if run.status == status and run.asks == asks and run.reason == reason then return end
  local was, asked = run.status, run.asks
  if was then runs.unindex(run) end
  save(run).status, run.reason, run.asks, run.updated = status, reason, asks, now
  runs.index(run, (asked ~= asks or not was) and {'*', status} or {status})
  if not run.parent and ENDED[status] then call('ZADD', prefix .. 'ended', now, run.id) end
  if ENDED[was] and not ENDED[status] then call('ZREM', prefix .. 'ended', run.id) end
  if was ~= status then
    runs.emit(run, {type = 'status', status = status, reason = reason})
    call('PUBLISH', prefix .. 'status:' .. run.id, status)
  end
  local newly = was and was ~= status and (ENDED[status] or status == 'paused')
  if run.notify and (newly or (asks and not asked)) then notify(run) end
  tell_parent(run)
end

-- A live run's status follows from its round.
local function refresh(run)
  if ENDED[run.status] then return end
  local round = rounds.get(run.round)
  local pause = run.paused or ((round.stalled or 0) > 0 and round.stall)
  if pause then return runs.set_status(run, 'paused', pause, true) end
  local waits = round.open > 0 and round.resting == round.open
  runs.set_status(run, waits and 'waiting' or 'running', nil, round.asking > 0)
end

function runs.pause(run, reason)
  save(run).paused, touched[run] = reason, true
end

function runs.finish(run, status, reason, output)
  local job = runs.caller(run)
  save(run).paused, run.halted = nil, nil
  if job and status == 'done' then
    jobs.finish(job, nil, output)
  elseif job then
    jobs.finish(job, 'error', 'The sub-agent ended as ' .. status .. '. ' .. reason)
  end
  runs.set_status(run, status, reason)
end

local function observe(name, label, ms)
  local bucket = ms <= 10 and '0.01' or ms <= 100 and '0.1' or ms <= 1000 and '1' or ms <= 10000 and '10'
    or ms <= 60000 and '60' or ms <= 600000 and '600' or '+Inf'
  runs.count(name .. '|' .. bucket .. '|' .. label, 1)
  if ms > 0 then runs.count(name .. '|sum|' .. label, ms / 1000) end
end

local function call_moved(run, job)
  local event = {call_id = job.id, name = job.name}
  if not job.announced then
    job.announced, event.type = true, 'call_queued'
    runs.emit(run, event)
  end
  if job.state == 'running' and not job.gated then
    event.type, event.worker, event.attempt = 'call_started', job.worker, job.attempt
  elseif job.state == 'waiting' then
    event.type, event.why = 'call_waiting', job.why
  elseif job.state == 'done' then
    event.type, event.failure = 'call_ended', job.failure
  else
    return
  end
  runs.emit(run, event)
end

local function call_ended(job)
  local round = save(rounds.get(job.round))
  if job.stalled then round.stalled, job.stalled = round.stalled - 1, nil end
  if not job.failure then
    round.latest = round.latest or {}
    round.latest[job.name] = math.max(round.latest[job.name] or 0, tonumber(job.slot))
  end
  if job.started then
    observe('tool_seconds', job.name, now - job.started)
    runs.count('calls|' .. (job.failure or 'ok') .. '|' .. job.name, 1)
  end
  local child = job.child and job.failure == 'cancelled' and runs.get(job.child)
  if child then runs.cancel(child, 'Its parent was cancelled.') end
end

function hooks.moved(job)
  local run = runs.of(job)
  if not run then return end
  touched[run] = true
  if job.state == 'running' then observe('wait_seconds', job.queue, now - job.sent) end
  if job.slot == 'body' then return runs.turn_moved(run, job) end
  call_moved(run, job)
  if job.state == 'done' then call_ended(job) end
end

function hooks.flush()
  while next(touched) do
    local run = next(touched)
    touched[run] = nil
    if runs.get(run.id) then refresh(run) end
  end
  for id, events in pairs(emitted) do
    if runs.get(id) then
      call_in_parts('RPUSH', prefix .. 'events:' .. id, events)
      call('PUBLISH', prefix .. 'events:' .. id, '')
    end
  end
  for name, amount in pairs(counted) do call('HINCRBYFLOAT', prefix .. 'metrics', name, amount) end
end
