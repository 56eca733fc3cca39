-- The job of an `agent.s()` task starts its run, waits for that to end, and then goes out again with the
-- outcome. It has a copy of its own, since the run may go on or be pruned before a worker comes.

local cancel = require('cancel')
local claims = require('claims')
local jobs = require('jobs')
local runs = require('runs')
local values = require('values')

local tasks = ...

local function give(job, outcome)
  values.set(job, 'reply', outcome)
  job.replied, job.attempt, job.losses = true, nil, nil
  jobs.release(job)
end

function tasks.finish(run)
  local job, answer = jobs.get(run.task), runs.answer(run)
  run.task = nil
  if not (job and job.why == 'run') then return end
  give(job, answer and '{"answer":' .. answer .. '}' or cjson.encode({status = run.status, reason = run.reason}))
end

function tasks.wait(args)
  local job, run = claims.release(args.claim.token), runs.visible(args.id)
  if not job then return end
  job.child = args.id
  if not run then return give(job, cjson.encode({status = 'cancelled', reason = 'It was deleted.'})) end
  jobs.wait(job, 'run')
  run.task = job.id
  if runs.has_ended(run) then tasks.finish(run) end
end

function tasks.ended(job)
  local run = runs.get(job.child)
  if not (run and run.task == job.id) then return end
  run.task = nil
  cancel.run(run, 'Its task was revoked.')
end
