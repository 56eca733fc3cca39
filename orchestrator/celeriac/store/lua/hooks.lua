-- What the engine asks of runs. See the engine's jobs.lua.

local batches = require('batches')
local budget = require('budget')
local cancel = require('cancel')
local chores = require('chores')
local clock = require('clock')
local events = require('events')
local history = require('history')
local interrupt = require('interrupt')
local jobs = require('jobs')
local keys = require('keys')
local metrics = require('metrics')
local nesting = require('nesting')
local prune = require('prune')
local quarantine = require('quarantine')
local runs = require('runs')
local status = require('status')
local tasks = require('tasks')
local turn = require('turn')
local values = require('values')

local hooks = ...
local now = clock.now

local FOR_A_PERSON = {approval = true, lost = true, deferred = true}
local COUNTED = {approval = true, lost = true, deferred = true, sleep = true, order = true}
-- After so many tries, a job's note says why its run is not moving.
local TURN_FAILURES, PASSES = 2, 8

function hooks.admit(job)
  if job.kind == 'batch' then return batches.admit(job) end
  local run = runs.of(job)
  if not run then return jobs.round(job).disposable or jobs.move(job, 'idle') end
  quarantine.check(run)
  if job.kind == 'turn' then return turn.admit(run, job) end
  if run.quarantined then return jobs.move(job, 'held', 'paused') end
  return job.needs_approval or not job.delegates or budget.reserve(run, job)
end

function hooks.adapt_limits(opener, limits)
  local run = limits[1].is_key and runs.of(opener)
  if run and run.parent then nesting.share_key(run, limits[1]) end
end

function hooks.limits_above(job)
  local run = job.index and runs.of(job)
  return run and run.parent and nesting.limits_above(run)
end

function hooks.brief(job, grant, blobs)
  if job.replied then blobs.reply = values.get(job, 'reply') end
  if job.kind == 'batch' then grant.batch, grant.now = jobs.round(job).batch, now end
  local run = runs.of(job)
  if not run then return end
  grant.trace_context, grant.agent = run.trace_context, run.agent
  grant.tenant, grant.own_tools = run.tenant, run.config.own_tools
  if job.wants_context then
    grant.labels, blobs.context = run.labels, keys.run(run.root or run.id):get('context')
  end
  if job.kind == 'turn' then turn.brief(run, job, grant, blobs) end
end

local function announce_wait(run, job)
  local event = {type = 'call_waiting', call_id = job.id, name = job.name, why = job.why}
  if job.why == 'agent' then event.child = job.child end
  if (job.why == 'approval' or job.why == 'lost') and job.question > 1 then
    event.call_id = job.id .. '~' .. job.question
  end
  for listener in runs.upwards(run) do
    events.emit(listener, event)
    if not FOR_A_PERSON[job.why] then return end
    if listener.config.notify and not listener.notice and job.why ~= 'deferred' then
      listener.notice = 'due'
      status.touch(listener)
    end
    event.sub_agent, event.sub_run = run.agent, run.id
  end
end

local function call_moved(run, round, job, was)
  local was_spared = round.winds_down and (was == 'running' or was == 'waiting')
  if was_spared and job.state ~= 'done' then interrupt.look_again(run, round, job) end
  if was == 'idle' then events.emit_call(run, 'call_queued', job) end
  status.count(job, round, job.state == 'running' and 'running' or COUNTED[job.why] and job.why or nil)
  if job.state == 'running' and not job.needs_approval then
    events.emit_call(run, 'call_started', job, 'worker', 'attempt')
  elseif job.state == 'waiting' then
    announce_wait(run, job)
  elseif run.parent and (job.why == 'key' or job.why == 'limit') then
    chores.add('nesting', job.id)
  elseif job.state == 'done' then
    events.emit_call(run, 'call_ended', job, job.failure and 'failure')
    if run.config.program and not (job.attempt or job.read_only or job.failure == 'invalid') then
      run.never_ran = run.never_ran or {}
      run.never_ran[job.name] = (run.never_ran[job.name] or 0) + 1
    end
    if not job.failure then
      round.latest = round.latest or {}
      round.latest[job.name] = math.max(round.latest[job.name] or 0, job.index)
    end
    if job.started then
      metrics.observe('tool_seconds', job.name, (job.left or now) - job.started)
      metrics.count('calls', job.failure or 'ok', job.name, 1)
    end
  end
end

local function note_progress(run, round, job, was)
  local keeps_failing = job.kind == 'turn' and (job.failures or 0) >= TURN_FAILURES
  if keeps_failing or (job.passes or 0) >= PASSES then
    if job.note and not (round.counts or {}).running then run.stuck = job.name .. ': ' .. job.note end
  elseif was == 'idle' or (job.state ~= 'held' and job.state ~= 'queued') then
    round.moved_at, run.stuck = now, nil
  end
end

function hooks.moved(job, was)
  local run, round = runs.of(job), jobs.round(job)
  if not run then
    if job.kind == 'batch' and job.state == 'done' then batches.forget(round) end
    if job.kind == 'start' and job.state == 'done' then tasks.ended(job) end
    return
  end
  status.touch(run)
  if job.reserved and (turn.has_returned(job, was) or job.state == 'idle') then budget.release(run, job) end
  if job.state == 'running' then metrics.observe('wait_seconds', job.queue, now - job.sent) end
  if job.kind == 'turn' then turn.moved(run, job, was) else call_moved(run, round, job, was) end
  note_progress(run, round, job, was)
end

function hooks.recall(job)
  local child = runs.get(job.child)
  if not child or runs.has_ended(child) then return false end
  cancel.run(child, job.recalled.cancelled and 'Its call was cancelled.' or 'Its call timed out.')
  return true
end

function hooks.crashed(job, losses)
  local run = runs.of(job)
  job.losses = nil
  jobs.move(job, 'idle')
  if run then
    status.pause(run, 'The worker died each of the ' .. losses .. ' times that it took this turn, as it would ' ..
      'if it ran out of memory. Give workers more, or look for what the turn does to them, then resume.')
  end
end

function hooks.rolled_back()
  quarantine.begin()
end

function hooks.sweep(args)
  local upkeep = args.upkeep
  local moves = (upkeep.history or history.is_on()) and history.sweep(upkeep)
  return upkeep.retention and prune.expired(upkeep.retention) or moves
end
