-- A turn: whether it may start, what it is told, and its writes. Each write carries the turn's
-- claim, so a worker that was replaced changes nothing.

local accounts = require('accounts')
local batches = require('batches')
local budget = require('budget')
local cancel = require('cancel')
local claims = require('claims')
local clock = require('clock')
local events = require('events')
local excerpts = require('excerpts')
local interrupt = require('interrupt')
local jobs = require('jobs')
local keys = require('keys')
local rounds = require('rounds')
local runs = require('runs')
local status = require('status')
local tenants = require('tenants')
local values = require('values')
local warming = require('warming')

local turn = ...

-- Up to these sizes, what a turn needs comes with its claim. Beyond them it reads in parts.
local SMALL_CONTEXT, SMALL_ROUND, SMALL_OUTCOMES = 2000000, 1000, 128000

local function is_first_of_sub_agent(run)
  return run.parent and run.turn == 0 and not (run.config.economy or run.config.program)
end

function turn.admit(run, job)
  if jobs.round(job).winds_down == 'to_stop' then return cancel.run(run, interrupt.CAUSE) end
  if job.replied then return true end  -- It is paid for.
  if run.paused then return jobs.move(job, 'idle') end
  if is_first_of_sub_agent(run) and not warming.admit(run, job) then return end
  return tenants.has_room(run, job) and budget.reserve(run, job) and tenants.reserve(run, job)
end

function turn.brief(run, job, grant, blobs)
  local round = jobs.round(job)
  local memo = round.memo
  grant.config, grant.turn, grant.memo, grant.waited = run.config, run.turn, memo, job.sent - job.created
  grant.created, grant.log_length = run.created, keys.log(run.id):length()
  accounts.brief(run, grant)
  if (memo.context_bytes or 0) <= SMALL_CONTEXT then blobs.log = keys.log(run.id):range(memo.context_at) end
  if job.replied then grant.sent_with = job.facts end
  if not (memo.hold_inbox or job.replied) then blobs.inbox = keys.inbox(run.id):range(0) end
  if not round.ungathered then return end
  grant.calls, blobs.plan = round.size, keys.data(round.id):get('plan')
  if run.config.program then blobs.state = keys.data(round.id):get('state') end
  if round.size <= SMALL_ROUND and round.bytes <= SMALL_OUTCOMES then
    local docs, data = keys.round(round.id), keys.data(round.id)
    blobs.docs, blobs.outputs = docs:get_many('', round.size), data:get_many('out:', round.size)
  end
end

-- The job has no request out any more, so what it had reserved is free.
function turn.has_returned(job, was)
  return (was == 'running' or was == 'waiting') and job.why ~= 'batch'
end

-- However an attempt ends without storing its reply, its text is withdrawn.
function turn.moved(run, job, was)
  if job.promised and turn.has_returned(job, was) then tenants.release(job) end
  if job.batch and job.why ~= 'batch' then batches.drop(job) end
  if job.replied and (job.state == 'idle' or job.state == 'done' or (was == 'running' and job.why == 'timer')) then
    values.set(job, 'reply', '')
    job.replied, job.facts = nil, nil
  end
  if was == 'running' and job.paid then accounts.settle(job) end
  if job.serial and job.state ~= 'done' then events.emit(run, {type = 'discarded'}) end
  job.serial, job.reported, job.events_from = nil, nil, nil
  local stands_back = job.state == 'idle' or job.why == 'budget' or job.why == 'api' or job.why == 'tenant'
  if stands_back and is_first_of_sub_agent(run) then warming.leave(run) end
end

-- An op that `settles` ends its claim, whether or not that still stands.
local function claimed(write, settles)
  return function(args)
    local job = claims.job(args.claim)
    if settles then claims.release(args.claim.token) end
    local run = job and runs.of(job)
    if run then write(run, job, args) end
  end
end

-- `usage` is the attempt's total so far, and `serial` counts its reports, so a report that arrives
-- twice counts once.
local function record(run, job, report)
  job.request_id = report.request_id or job.request_id
  if report.serial <= (job.serial or 0) or not (report.events or next(report.usage)) then return end
  budget.spend(run, job, report.usage, job.reported or {})
  tenants.spend(run, report.usage, job.reported or {})
  job.events_from = job.events_from or keys.events(run.id):length()
  job.serial, job.reported = report.serial, report.usage
  for _, encoded in ipairs(report.events or {}) do events.emit_encoded(run, encoded) end
  if is_first_of_sub_agent(run) then warming.finish(run) end
  if run.stuck then status.touch(run) end
  run.stuck = nil
end

turn.stream = claimed(function(run, job, args)
  record(run, job, args.report)
end)

-- Store the user message that is about to be sent: the round's results and `args.inbox` messages.
turn.append = claimed(function(run, job, args)
  if keys.log(run.id):length() ~= args.at then return end
  keys.log(run.id):push(args.message)
  if args.inbox > 0 then keys.inbox(run.id):drop(args.inbox) end
  if jobs.round(job).ungathered then excerpts.replace(jobs.round(job), args.excerpts) end
  jobs.round(job).ungathered = nil
end)

-- For a run that was stored with no model: the first worker to take its turn supplies one.
turn.configure = claimed(function(run, _, args)
  run.config.model, run.config.params = args.model, args.params
end)

-- The API has refused something in the conversation, and the memo says how to go on without it.
turn.revise = claimed(function(_, job, args)
  jobs.round(job).memo = args.memo
end)

-- Store the reply. With a `plan`, that seals the round which the turn's chord has opened. A program
-- that fails has an `answer` too: what its caller is told.
turn.commit = claimed(function(run, job, args)
  record(run, job, args.report)
  local round = args.plan and rounds.seal(job) or rounds.create_after(job, args.round, runs.next_turn(run))
  assert(round.id == args.round and round.size == args.calls, 'the round is not whole')
  assert(keys.log(run.id):length() == args.log_length, 'the message that the reply answers is not stored')
  local said = args.pack_events and job.events_from and excerpts.pack_events(run, job.events_from, args.log_length)
  job.ended = clock.now
  jobs.move(job, 'done')

  local log = keys.log(run.id)
  if run.config.program then keys.data(run.round):remove('state') end
  if args.state then keys.data(round.id):set('state', args.state) end
  runs.advance(run, round, args.memo)
  round.reply_at = log:length()
  for _, message in ipairs(args.messages) do log:push(message) end
  events.emit(run, {
    type = 'reply', turn = run.turn, stop_reason = args.stop_reason, calls = args.calls, said = said or nil,
  })
  if args.plan then
    keys.data(round.id):set('plan', args.plan)
    if args.excerpts then keys.data(round.id):put('inputs', args.excerpts) end
    round.ungathered = true
  end
  if not (args.answer or args.failure) or keys.inbox(run.id):length() > 0 then return rounds.arm(round) end
  if args.answer then
    keys.data(round.id):set('answer', excerpts.point_to(args.answer, args.messages[1], round.reply_at))
  end
  status.finish(run, args.failure and 'failed' or 'done', args.failure)
end, true)

-- Pause or fail. The turn stays in place, so that `resume` can take it again.
turn.stop = claimed(function(run, job, args)
  values.set(job, 'in', '')
  job.failures = nil
  jobs.move(job, 'idle')
  if args.status == 'paused' then status.pause(run, args.reason) else status.finish(run, 'failed', args.reason) end
end, true)

turn.progress = claimed(function(run, job, args)
  if job.progress == args.message then return end
  job.progress = args.message
  events.emit(run, {type = 'call_progress', call_id = job.id, name = job.name, message = args.message})
end)
