-- A sub-agent is a run that does the work of a call. The call waits for it, and keeps its limits
-- and its timeout meanwhile.

local budget = require('budget')
local claims = require('claims')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local limits = require('limits')
local runs = require('runs')
local start = require('start')
local status = require('status')

local subagents = ...
local MAX_DEPTH = 8

-- The call in the parent run that waits for this one.
function subagents.caller(run)
  local job = run.call and jobs.get(run.call)
  return job and job.why == 'agent' and job.child == run.id and job or nil
end

-- One step starts the child and parks the call. The call's id names the child.
function subagents.start(args)
  local job = claims.job(args.claim)
  local parent = job and runs.of(job)
  if not parent then
    claims.release(args.claim.token)
    return
  end
  if (parent.depth or 0) >= MAX_DEPTH then return db.refuse('depth', tostring(MAX_DEPTH)) end
  local id = job.child and job.id .. '.' .. job.attempt or job.id
  if runs.get(id) then return db.refuse('exists', id) end
  local due = job.due
  claims.release(args.claim.token)
  job.child = id
  jobs.wait(job, 'agent')
  limits.take(job)
  if due then jobs.wake_at(job, due) end
  local run = args.run
  run.parent, run.call, run.root, run.depth = parent.id, job.id, parent.root or parent.id, (parent.depth or 0) + 1
  run.tenant, run.labels, run.tags = parent.tenant, parent.labels, parent.tags
  run.config.priority, run.config.share = parent.config.priority, parent.config.share
  run.config.economy = run.config.economy or parent.config.economy
  if run.config.program then run.config.spec = parent.config.spec end
  keys.children(parent.id):push(id)
  budget.hand_over(start.create(id, args, {root = jobs.round(job).root, parent = job.task}))
end

-- What Claude must know of a program that did not end by itself. `sent` is in programs/record.py.
local function stop_program(job, run)
  local sent, recalled = {}, job.recalled
  for name, count in pairs(cjson.decode(keys.data(run.round):get('plan') or '{}').sent or {}) do
    count = count - ((run.never_ran or {})[name] or 0)
    if count > 0 then sent[#sent + 1] = count .. ' of ' .. name end
  end
  table.sort(sent)
  local cause = recalled and (recalled.cancelled or 'TimeoutError: the program timed out.') or run.reason
  local effects = sent[1] and 'It had sent calls that may have taken effect, so check before repeating them: ' ..
    table.concat(sent, ', ') .. '.' or 'It had changed nothing.'
  local failure = recalled and not recalled.cancelled and 'timeout' or 'cancelled'
  jobs.finish(job, failure, cause .. ' The program was stopped. ' .. effects)
end

local function give_outcome(job, run)
  if run.status == 'done' then return jobs.deliver(job, runs.answer(run)) end
  if run.config.program then
    local report = keys.data(run.round):get('answer')
    if report then return jobs.deliver(job, report, true) end
    return stop_program(job, run)
  end
  if job.recalled then return jobs.recalled(job, not run.config.unsafe) end
  local text = 'The sub-agent ended as ' .. run.status .. '. ' .. run.reason
  if run.status == 'failed' then return jobs.retry_or_finish(job, 'error', text) end
  if not jobs.round(job).winds_down then return jobs.finish(job, 'error', text) end
  jobs.finish(job, 'cancelled', text .. ' The calls that it had made by then have taken effect.')
end

-- What a live sub-agent means for the run above it. Nothing, if it simply runs.
function subagents.label(run)
  if run.status == 'paused' then return 'agent_paused' end
  if run.status == 'waiting' then return run.asks and 'agent_asks' or 'agent_waits' end
  return run.asks and 'agent_runs_and_asks' or nil
end

-- Pass a sub-agent's status on to its call.
function subagents.report(run)
  local job = subagents.caller(run)
  if not job then return end
  if runs.has_ended(run) then return give_outcome(job, run) end
  local round = jobs.round(job)
  if run.status == 'paused' then round.stall = 'Sub-agent ' .. run.id .. ' is paused: ' .. run.reason end
  status.count(job, round, subagents.label(run))
  local parent = runs.of(job)
  if parent then status.touch(parent) end
end
