-- A job's life. Its id is ROUND-SLOT, and its state is one of:
--   idle     a round's body that is not due
--   held     will go out by itself; why = key, limit, window, timer, halt
--   queued   its message is on the way
--   running  claimed
--   waiting  its outcome comes later; why = approval, lost, sleep, deferred, agent
--   done     it has its one outcome

jobs.get = remembered(function(id)
  local round, slot = id:match('^(%w+)%-(%w+)$')
  return round and read('round:' .. round, slot, {id = id, round = round, slot = slot})
end)

function jobs.create(round, slot, doc)
  doc.state, doc.created = 'idle', now
  local about = {id = round.id .. '-' .. slot, round = round.id, slot = slot}
  return save(adopt('round:' .. round.id, slot, doc, about))
end

function jobs.put(job, field, bytes)
  call('HSET', prefix .. 'data:' .. job.round, field .. ':' .. job.slot, bytes)
end

function jobs.fetch(job, field)
  return call('HGET', prefix .. 'data:' .. job.round, field .. ':' .. job.slot)
end

-- Keep the round's counts of members that rest (nothing is being done for them) or need a person.
function jobs.mark(job, rests, asks)
  if job.rests == (rests or nil) and job.asks == (asks or nil) then return end
  local round = save(rounds.get(job.round))
  round.resting = round.resting + (rests and 1 or 0) - (job.rests and 1 or 0)
  round.asking = round.asking + (asks and 1 or 0) - (job.asks and 1 or 0)
  save(job).rests, job.asks = rests or nil, asks or nil
end

-- Every change of state comes through here, and gives up what the old state held.
function jobs.move(job, state, why)
  if job.due then timers.clear('job', job.id) end
  if job.state == 'queued' then
    call('ZREM', prefix .. 'sent:' .. job.queue, job.id)
    rounds.leave_window(job, state == 'running')
  elseif job.why == 'window' then
    if state ~= 'queued' then call('ZREM', rounds.backlog(job.round, job.queue), job.id) end
    jobs.count_backlog(job, -1)
  elseif job.why == 'limit' then
    call('ZREM', prefix .. 'gate:' .. job.gate.name, job.id)
  elseif job.token then
    -- Still set, so the holder has not reported back: the code is running.
    call('PUBLISH', prefix .. 'holder:' .. job.holder, job.token)
  end
  if job.permit and not (state == 'queued' or state == 'running' or why == 'window') then
    limits.return_permit(job)
  end
  if job.state == 'running' and state ~= 'done' then job.left = now elseif state == 'running' then job.left = nil end
  save(job).state, job.why, job.due, job.token, job.note = state, why, nil, nil, nil
  jobs.mark(job, state == 'waiting' or why == 'key', why == 'approval' or why == 'lost')
  hooks.moved(job)
end

function jobs.wake_at(job, due)
  job.due = math.ceil(math.max(now, math.min(due, 9e13)))  -- cjson keeps 14 digits.
  timers.set('job', job.id, job.due)
end

function jobs.postpone(job, delay, note)
  jobs.move(job, 'held', 'timer')
  jobs.wake_at(job, now + delay)
  job.note = note
end

jobs.queue = remembered(function(name)
  return read('queues', name) or save(adopt('queues', name, {taken = 0}))
end)

function jobs.count_backlog(job, change)
  local queue = save(jobs.queue(job.queue))
  queue.backlog = (queue.backlog or 0) + change
end

function jobs.nudge(job)
  if job.state ~= 'queued' then jobs.move(job, 'queued') end
  save(job).sends, job.sent = (job.sends or 0) + 1, now
  call('ZADD', prefix .. 'sent:' .. job.queue, now, job.id)
  jobs.queue(job.queue)
  nudges[#nudges + 1] = {
    job.id, job.sends, rounds.get(job.round).scope, job.queue, job.name, job.summary or '',
    job.timeout or 0, job.soft_timeout or 0,
  }
end

-- Send a job on its way: through its key, its limit and its round's window. A gated job only
-- goes out to be checked, which takes no limit.
function jobs.release(job)
  if job.slot == 'body' then return jobs.nudge(job) end
  if not job.gated then
    if job.key and not limits.first_in_line(job) then return jobs.move(job, 'held', 'key') end
    if job.gate then return limits.wait(job) end
  end
  rounds.enter_window(job)
end

-- Record the one outcome and count the chord down. `failure` is nil for a success.
function jobs.finish(job, failure, output, media, trace)
  jobs.put(job, 'out', output)
  if media and media ~= '' then jobs.put(job, 'media', media); job.media = #media end
  if trace and trace ~= '' then jobs.put(job, 'trace', trace) end
  job.failure, job.size, job.ended = failure, #output, now
  jobs.move(job, 'done')
  if job.key then limits.advance_line(job.key) end
  rounds.count_down(job)
end

function jobs.retry_or_finish(job, failure, text, trace)
  local failures = job.failures or 0
  if failures >= (job.retries or 0) then return jobs.finish(job, failure, text, nil, trace) end
  job.failures = failures + 1
  if trace then jobs.put(job, 'trace', trace) end
  jobs.postpone(job, math.min(500 * 2 ^ failures, 300000) * (1 + math.random() / 2), 'retrying')
end

local UNKNOWN = ' Its outcome is unknown: it may or may not have taken effect. Check before repeating it.'

-- The code started and nobody saw it end, and it is not safe to repeat.
function jobs.lose_track(job, cause)
  if not job.ask_if_lost then return jobs.finish(job, 'unknown', cause .. UNKNOWN) end
  jobs.move(job, 'waiting', 'lost')
  job.note = cause
end

function jobs.time_out(job)
  local cause = 'TimeoutError: the call timed out after ' .. job.timeout .. ' s.'
  if job.safe or job.gated then return jobs.retry_or_finish(job, 'timeout', cause) end
  jobs.lose_track(job, cause)
end

local MAX_LOSSES = 4

function jobs.lose(job)
  if job.due and job.due <= now then return jobs.time_out(job) end
  if not (job.safe or job.gated) then
    return jobs.lose_track(job, 'The worker was lost while this call ran.')
  end
  job.losses = (job.losses or 0) + 1
  if job.losses >= MAX_LOSSES and job.slot ~= 'body' then
    local text = 'The worker died each of the ' .. job.losses .. ' times that this call ran. Gave up.'
    return jobs.finish(job, 'crashed', text)
  end
  jobs.release(job)
end

function jobs.cancel(job, cause)
  if job.state == 'done' then return end
  local text = ' It never started.'
  if job.attempt then text = job.read_only and ' It did not finish.' or UNKNOWN end
  jobs.finish(job, 'cancelled', cause .. text)
end

-- A waiting job may carry the outcome that it gets when its time is up.
function jobs.on_timer(job)
  if job.state == 'running' then return jobs.time_out(job) end
  if job.state == 'held' then return jobs.release(job) end
  jobs.finish(job, job.fallback.failure, job.fallback.output)
end

function timers.set(kind, name, due)
  call('ZADD', prefix .. 'timers', due, kind .. '|' .. name)
end

function timers.clear(kind, name)
  call('ZREM', prefix .. 'timers', kind .. '|' .. name)
end

function ops.cancel_job(args)
  local job = jobs.get(args.job)
  if job then jobs.cancel(job, args.cause) end
end
