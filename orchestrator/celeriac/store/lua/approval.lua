-- Decisions on a call that waits. A call can ask more than once: for approval, and again each time
-- its outcome is lost. So a decision names its question, and one that is repeated answers nothing new.

local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local runs = require('runs')
local values = require('values')

local approval = ...

local DENIALS = {
  approval = {'denied', 'A person denied this call, so it did not run.'},
  lost = {'unknown', 'The outcome of this call is unknown, and a person chose not to run it again.'},
  deferred = {'denied', 'A person denied this call.'},
}

local function asks(job, question)
  return (job.why == 'approval' or job.why == 'lost') and job.question == (question or 1)
end

-- Each returns true if the decision applied.
local decisions = {}

function decisions.approved(job, args)
  if not asks(job, args.question) then return end
  if args.arguments then
    values.set(job, 'in', args.arguments)
    job.summary = nil
  end
  job.needs_approval, job.cleared = nil, true
  jobs.release(job)
  return true
end

function decisions.denied(job, args)
  if not (asks(job, args.question) or (job.why == 'deferred' and not args.question)) then return end
  local denial = DENIALS[job.why]
  jobs.finish(job, denial[1], denial[2] .. (args.reason and ' Reason: ' .. args.reason or ''))
  return true
end

function decisions.completed(job, args)
  -- A webhook can answer before the tool that defers has returned.
  local early = job.state == 'running' and not job.needs_approval and not job.delegates
  local open = early or job.why == 'deferred' or job.why == 'lost' or job.why == 'sleep'
  if not open or (args.question and not asks(job, args.question)) then return end
  job.token, job.size = nil, values.set_pieces(job, 'out', args.output)
  if args.media[1] then job.media = values.set_pieces(job, 'media', args.media) end
  jobs.deliver(job)
  return true
end

function decisions.cancelled(job)
  if job.state == 'done' then return end
  jobs.cancel(job, 'A person cancelled this call.')
  return true
end

local function belongs_to(job, run)
  for owner in runs.upwards(runs.of(job)) do
    if owner == run then return true end
  end
end

-- The decision that this one comes after: the answer to its question, or else the last.
local function earlier(job, args)
  local made = job.decisions or {}
  local names_question = args.question or args.decision == 'approved' or args.decision == 'denied'
  local last = made[#made]
  if last and not args.question and not last.question and last.decision == args.decision then return last end
  for _, decision in ipairs(names_question and made or {}) do
    if decision.question == (args.question or 1) then return decision end
  end
  return last
end

approval.decide = runs.request(function(run, args)
  local job = jobs.get(args.call)
  if not (job and job.index and belongs_to(job, run)) then return db.refuse('no_call') end
  local question = (job.why == 'approval' or job.why == 'lost') and job.question or nil
  if decisions[args.decision](job, args) then
    for owner in runs.upwards(runs.of(job)) do owner.notice = owner.notice == 'due' and 'due' or nil end
    job.decisions, jobs.round(job).decided = job.decisions or {}, true
    table.insert(job.decisions, {
      decision = args.decision, by = args.by, reason = args.reason, at = clock.now, question = question,
      edit = args.arguments,
    })
    return
  end
  local last = earlier(job, args)
  local same = last and last.decision == args.decision and last.edit == args.arguments
  if same and (args.decision ~= 'completed' or job.reviewed or values.get(job, 'out') == args.output[1]) then return end
  return db.refuse('conflict', last and last.decision .. ' by ' .. last.by or job.why or job.state)
end)
