-- A job's life; its states and fields are in schema.py. Its id is ROUND-INDEX, or ROUND-body.
--
-- The engine knows jobs only by name. The layer above brings a `hooks` file:
--   admit(job)                false to refuse a claim, having moved the job elsewhere
--   adapt_limits(job, limits) of a member in the round that this job opens
--   limits_above(job)         the names of limits that are held for it by the jobs that delegated to it
--   brief(job, grant, blobs)  add to what a claim returns
--   moved(job, was)           a job has left the state `was`
--   recall(job)               stop what works on a delegated job's behalf; false if nothing does
--   crashed(job, losses)      a body kills each worker that takes it
--   rolled_back()             Redis restarted, and may have lost writes
--   sweep(args)               upkeep, on the rescuer's clock; true if it found work

local chores = require('chores')
local claims = require('claims')
local clock = require('clock')
local due = require('due')
local hooks = require('hooks')
local keys = require('keys')
local limits = require('limits')
local rounds = require('rounds')
local upkeep = require('upkeep')
local values = require('values')
local windows = require('windows')

local jobs = ...
jobs.stage = 1
local now = clock.now
local round_of, field_of = {}, {}

local MAX_LOSSES = 4
local UNKNOWN = ' Its outcome is unknown: it may or may not have taken effect. Check before repeating it.'

local function adopt(round, field, job)
  job.id, round_of[job], field_of[job] = round.id .. '-' .. field, round, field
  return job
end

function jobs.at(round, field)
  field = field .. ''
  local job = keys.round(round.id):doc(field)
  return job and (job.id and job or adopt(round, field, job))
end

function jobs.get(id)
  local round_id, field = id:match('^(%w+)%-(%w+)$')
  local round = round_id and field ~= 'round' and rounds.get(round_id)
  return round and jobs.at(round, field) or nil
end

function jobs.round(job)
  return round_of[job]
end

-- Its index as text, or 'body'.
function jobs.field(job)
  return field_of[job]
end

function jobs.create(round, job)
  local field = (job.index or 'body') .. ''
  job.state, job.created = 'idle', now
  return adopt(round, field, keys.round(round.id):put(field, job))
end

-- Every change of state comes through here, and gives up what the old state held.
function jobs.move(job, state, why, note)
  local was = job.state
  if job.due then chores.clear('jobs', job.id) end
  if job.line then keys.line(job.line):remove(job.id) end
  if job.token then claims.stop(job) end
  if job.draft then rounds.discard(job) end
  if was == 'queued' or job.why == 'window' then windows.leave(job, state) end
  if job.admitted and state ~= 'queued' and why ~= 'window' and why ~= 'share' then limits.give_back(job) end
  if was == 'running' then job.left = state ~= 'done' and now or nil elseif state == 'running' then job.left = nil end
  job.state, job.why, job.due, job.line, job.token, job.note = state, why, nil, nil, nil, note
  hooks.moved(job, was)
end

-- Wait in a line, for whoever keeps that line to release it.
function jobs.hold(job, why, line, place)
  jobs.move(job, 'held', why)
  job.line = line
  keys.line(line):add(job.id, place)
end

-- Up to `count` jobs from the head of a line.
function jobs.first_in(line, count)
  local found = {}
  while true do
    local ids = keys.line(line):first(count)
    for _, id in ipairs(ids) do
      local job = jobs.get(id)
      if job and job.line == line then found[#found + 1] = job else keys.line(line):remove(id) end
    end
    if found[1] or not ids[1] then return found end
  end
end

function jobs.wake_at(job, time)
  job.due = math.ceil(math.max(now, math.min(time, 9e13)))  -- cjson keeps 14 digits.
  chores.add_at(job.due, 'jobs', job.id)
end

function jobs.postpone(job, delay, note)
  jobs.move(job, 'held', 'timer', note)
  jobs.wake_at(job, now + delay)
end

function jobs.queue(name)
  return keys.queues():doc(name) or keys.queues():put(name, {taken = 0})
end

function jobs.task_number(job)
  return job.sends - (job.same_task or 0)
end

function jobs.send(job)
  if job.keeps_task then job.same_task, job.keeps_task = (job.same_task or 0) + 1, nil end
  if job.state ~= 'queued' then jobs.move(job, 'queued') end
  job.sends, job.sent = (job.sends or 0) + 1, now
  keys.sent(job.queue):add(job.id, now)
  jobs.queue(job.queue)
  due.add(job)
  upkeep.stir()
end

-- Send a job on its way: past the call that it follows, its limits, and its round's window. One
-- that needs approval goes out only to be checked, which takes no limit.
function jobs.release(job)
  local cancelled = round_of[job].cancelled
  if cancelled and job.index then return jobs.cancel(job, cancelled) end
  if job.invalid then
    local text = job.invalid
    job.invalid = nil
    return jobs.finish(job, 'invalid', text)
  end
  if not job.needs_approval then
    if job.after then return jobs.move(job, 'held', 'order') end
    if job.limits then return limits.wait(job) end
  end
  windows.enter(job)
end

-- Record the one outcome and count the chord down. `failure` is nil for a success. Without
-- `output`, the caller has stored it and set `size`.
function jobs.finish(job, failure, output)
  if output then
    values.set(job, 'out', output)
    job.size = #output
  end
  job.failure, job.ended, job.fallback, job.recalled = failure, now, nil, nil
  job.in_review, job.fails = nil, nil
  jobs.move(job, 'done')
  rounds.count_down(job)
end

-- A result that no worker has seen: a sub-agent's, a person's, or the end of a sleep. A `reviewed` job
-- goes out once more with it, as one does that is to be checked for approval. With `fails`, it is an error's text.
function jobs.deliver(job, output, fails)
  if output then
    values.set(job, 'out', output)
    job.size = #output
  end
  if not job.reviewed then return jobs.finish(job, fails and 'error' or nil) end
  job.in_review, job.fails, job.needs_approval, job.fallback, job.recalled = true, fails, true, nil, nil
  jobs.move(job, 'held', 'paused')
  jobs.release(job)
end

function jobs.retry_or_finish(job, failure, text)
  local failures = job.failures or 0
  if failures >= (job.retries or 0) then return jobs.finish(job, failure, text) end
  job.failures = failures + 1
  jobs.postpone(job, math.min(500 * 2 ^ failures, 300000) * (1 + math.random() / 2), 'retrying')
end

function jobs.wait(job, why, note)
  if why == 'approval' or why == 'lost' then job.question = (job.question or 0) + 1 end
  jobs.move(job, 'waiting', why, note)
end

-- The code started and nobody saw it end, and it is not safe to repeat.
local function lose_track(job, cause)
  if not job.ask_if_lost then return jobs.finish(job, 'unknown', cause .. UNKNOWN) end
  jobs.wait(job, 'lost', cause)
end

function jobs.time_out(job, safe)
  local cause = 'TimeoutError: the call timed out after ' .. job.timeout .. ' s.'
  if safe then return jobs.retry_or_finish(job, 'timeout', cause) end
  lose_track(job, cause)
end

function jobs.is_safe(job)
  return job.safe or job.needs_approval
end

function jobs.is_overdue(job)
  return job.due and job.due <= now
end

function jobs.lose(job)
  if jobs.is_overdue(job) then return jobs.time_out(job, jobs.is_safe(job)) end
  if not jobs.is_safe(job) then return lose_track(job, 'The worker was lost while this call ran.') end
  job.losses = (job.losses or 0) + 1
  if job.losses < MAX_LOSSES then return jobs.release(job) end
  if not job.index then return hooks.crashed(job, job.losses) end
  jobs.finish(job, 'crashed', 'The worker died each of the ' .. job.losses .. ' times that this call ran. Gave up.')
end

-- A job that has handed its work on ends only once that work has stopped; see `jobs.recalled`.
-- With no `cause`, it has timed out.
local function recall(job, cause)
  job.recalled = {cancelled = cause}
  return job.why == 'agent' and hooks.recall(job)
end

function jobs.cancel(job, cause)
  if job.state == 'done' or recall(job, cause) then return end
  local text = ' It never started.'
  if job.attempt then text = job.read_only and ' It did not finish.' or UNKNOWN end
  jobs.finish(job, 'cancelled', cause .. text)
end

-- The work of a job that was cancelled or timed out has stopped. `safe`: it may be done again.
function jobs.recalled(job, safe)
  local cause = job.recalled.cancelled
  job.recalled = nil
  if not cause then return jobs.time_out(job, safe) end
  jobs.finish(job, 'cancelled', cause .. (safe and ' It did not finish.' or UNKNOWN))
end

-- Its timer. A waiting job may carry the outcome that it gets when its time is up.
function jobs.attend(id)
  local job = jobs.get(id)
  if not (job and job.due) then return end
  if job.due > now then return jobs.wake_at(job, job.due) end
  if job.state == 'running' then return jobs.time_out(job, jobs.is_safe(job)) end
  if job.state == 'held' then return jobs.release(job) end
  if job.fallback and not job.fallback.failure then return jobs.deliver(job, job.fallback.output) end
  if job.fallback then return jobs.finish(job, job.fallback.failure, job.fallback.output) end
  job.due = nil
  if not job.recalled and not recall(job) then jobs.recalled(job, false) end
end
