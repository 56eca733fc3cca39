-- Fleet-wide limits. A job takes its permit before its message goes out, so it waits in Redis
-- and not in a worker's slot. Its claim then keeps the permit until the code has stopped.

local stirred_gates, stirred_lines = {}, {}

function limits.join_line(job)
  call('RPUSH', prefix .. 'line:' .. job.key, job.id)
end

-- A job whose earlier attempt is still running waits behind itself.
function limits.first_in_line(job)
  return not job.live and call('LINDEX', prefix .. 'line:' .. job.key, 0) == job.id
end

function limits.advance_line(key)
  stirred_lines[key] = true
end

local function advance_line(key)
  local line = prefix .. 'line:' .. key
  while true do
    local id = call('LINDEX', line, 0)
    local job = id and jobs.get(id)
    if not id or (job and job.live) then return end
    if job and job.state ~= 'done' then
      if job.why == 'key' then jobs.release(job) end
      return
    end
    call('LPOP', line)
  end
end

local function gate_named(name)
  local gate = read('gates', name) or adopt('gates', name, {admitted = 0, running = 0})
  stirred_gates[name] = gate
  return save(gate)
end

-- A job's place counts from the head of the queue and not from its tail, so the first calls of
-- a small round pass the thousands that a large one has waiting.
function limits.wait(job)
  local gate, queue = gate_named(job.gate.name), prefix .. 'gate:' .. job.gate.name
  gate.concurrency, gate.rate, gate.period = job.gate.concurrency, job.gate.rate, job.gate.period
  jobs.move(job, 'held', 'limit')
  local round = save(rounds.get(job.round))
  local head = tonumber(call('ZRANGE', queue, 0, 0, 'WITHSCORES')[2] or 0)
  round.places = round.places or {}
  round.places[job.gate.name] = math.max(round.places[job.gate.name] or 0, head) + 1
  call('ZADD', queue, round.places[job.gate.name], job.id)
end

function limits.return_permit(job)
  local gate = gate_named(job.gate.name)
  gate.admitted, job.permit = gate.admitted - 1, nil
end

-- Returns what the claim must give back.
function limits.start(job, token)
  local hold = {job = job.id}
  if job.permit then
    limits.return_permit(job)
    local gate = gate_named(job.gate.name)
    gate.running, hold.gate = gate.running + 1, job.gate.name
    if gate.rate then call('ZADD', prefix .. 'starts:' .. job.gate.name, now, token) end
  end
  if job.key and not job.gated then job.live, hold.key = true, job.key end
  return hold
end

function limits.stop(hold)
  if hold.gate then
    local gate = gate_named(hold.gate)
    gate.running = gate.running - 1
  end
  if hold.key then
    local job = jobs.get(hold.job)
    if job then save(job).live = nil end
    limits.advance_line(hold.key)
  end
end

function limits.on_timer(name)
  if read('gates', name) then gate_named(name) end
end

local function open_gate(name, gate)
  local room, started = math.huge, 0
  if gate.concurrency then room = gate.concurrency - gate.admitted - gate.running end
  if gate.rate then
    -- Jobs on their way count as starts, so no span of one period ever holds more than `rate`.
    local starts = prefix .. 'starts:' .. name
    call('ZREMRANGEBYSCORE', starts, 0, now - gate.period)
    started = call('ZCARD', starts)
    room = math.min(room, gate.rate - started - gate.admitted)
    local oldest = call('ZRANGE', starts, 0, 0, 'WITHSCORES')[2]
    if oldest then timers.set('gate', name, oldest + gate.period) end
  end
  if room > 0 then
    for _, id in ipairs(call('ZRANGE', prefix .. 'gate:' .. name, 0, room - 1)) do
      local job = jobs.get(id)
      gate.admitted, job.permit = gate.admitted + 1, true
      rounds.enter_window(job)
    end
  end
  if gate.admitted + gate.running + started == 0 then
    timers.clear('gate', name)
    forget(gate)
  end
end

function limits.flush()
  for key in pairs(stirred_lines) do advance_line(key) end
  for name, gate in pairs(stirred_gates) do open_gate(name, gate) end
end
