-- Letting a paused or failed run go on, with its paused sub-agents, and a cancelled map too. An imported
-- run is brought to life by the same walk over its calls.

local accounts = require('accounts')
local budget = require('budget')
local cancel = require('cancel')
local chores = require('chores')
local db = require('db')
local jobs = require('jobs')
local limits = require('limits')
local maps = require('maps')
local quarantine = require('quarantine')
local rounds = require('rounds')
local runs = require('runs')
local status = require('status')
local subagents = require('subagents')

local resume = ...
resume.stage = 1

function resume.run(run)
  local round = runs.round(run)
  run.paused, run.quarantined = nil, nil
  quarantine.vouch(run)
  if run.items then
    maps.steer(run)
  elseif round then
    round.memo.pauses, round.memo.corrections, round.resumed = nil, nil, 0
    chores.add('resume', run.id)
    accounts.lift(rounds.body(round))
  end
  status.reopen(run)
end

resume.request = runs.request(function(run, args)
  if run.cancelling then return db.refuse('cancelling') end
  if run.config.program and runs.has_ended(run) then return db.refuse('program') end
  if run.items and run.status == 'done' then return db.refuse('map') end
  if run.status == 'done' or (run.status == 'cancelled' and not run.items) then return db.refuse(run.status) end
  return budget.change(run, args.budget) or resume.run(run)
end)

local function resume_call(run, job)
  if run.paused then return end
  if job.why == 'paused' then return jobs.release(job) end
  local child = job.why == 'agent' and runs.get(job.child)
  if child and (child.status == 'paused' or child.paused) then resume.run(child) end
end

-- An export holds no claims, limits or timers, so open calls start over from what it does hold.
local function revive_call(run, job)
  if job.state == 'running' and not job.token then return jobs.lose(job) end
  if job.due then jobs.wake_at(job, job.due) end
  if job.why == 'paused' and not run.paused then return jobs.release(job) end
  if job.why ~= 'agent' then return end
  local child = runs.get(job.child)
  if not child then return jobs.finish(job, 'error', 'The sub-agent was not in the export.') end
  limits.take(job)
  subagents.report(child)
end

function resume.attend(id)
  local run = runs.visible(id)
  local round = run and not runs.has_ended(run) and runs.round(run)
  if not round then return end
  if round.revived then
    local walked = rounds.walk(round, 'revived', function(job) revive_call(run, job) end)
    if not walked then return chores.add('resume', id) end
    if run.cancelling then cancel.run(run) elseif not run.paused then status.reopen(run) end
    status.touch(run)
  end
  if not rounds.walk(round, 'resumed', function(job) resume_call(run, job) end) then chores.add('resume', id) end
end
