-- What a person can do to a run: send, cancel, resume, and decide on its calls.

-- A request that is sent again after a lost reply must not act on what has happened since.
local function already_done(id, args)
  return args.request and call('HEXISTS', prefix .. 'run:' .. id, args.request) == 1
end

local function mark_done(id, args)
  if args.request then call('HSET', prefix .. 'run:' .. id, args.request, 1) end
end

local function run_op(write)
  return function(args, given)
    local run = runs.get(args.id)
    if not run then return refuse('missing') end
    if already_done(run.id, args) then return end
    local answer = write(run, args, given)
    if not answer then mark_done(run.id, args) end
    return answer
  end
end

local function reopen(run)
  if ENDED[run.status] then runs.set_status(run, 'running') end
  rounds.arm(rounds.get(run.round))
end

ops.send = run_op(function(run, args, given)
  -- Unread messages go to Claude as one, so together they must fit the limits of a prompt.
  local unread = (call('EXISTS', prefix .. 'inbox:' .. run.id) == 1 and run.unread or 0) + args.share
  if unread > 1 then return refuse('full') end
  save(run).unread = unread
  call('RPUSH', prefix .. 'inbox:' .. run.id, given[1])
  runs.emit(run, {type = 'message', text = args.text})
  if ENDED[run.status] then reopen(run) end
end)

function runs.cancel(run, reason)
  if ENDED[run.status] then return end
  local round = rounds.get(run.round)
  rounds.cancel(round, 'The run was cancelled.')
  jobs.move(rounds.body(round), 'idle')
  runs.finish(run, 'cancelled', reason)
end

ops.cancel = run_op(function(run) runs.cancel(run, 'It was cancelled.') end)

local function resume(run)
  local round = rounds.get(run.round)
  save(run).paused, run.halted, touched[run] = nil, nil, true
  save(round).memo.pauses, round.memo.corrections = nil, nil
  for job in rounds.members(round) do
    if job.why == 'halt' then jobs.release(job) end
    if job.stalled then resume(runs.get(job.child)) end
  end
  reopen(run)
end

ops.resume = run_op(function(run, args)
  if run.status == 'done' or run.status == 'cancelled' then return refuse('ended', run.status) end
  if args.budget.usd and run.usage.unpriced then return refuse('unpriced') end
  for name, limit in pairs(args.budget) do save(run).budget[name] = limit end
  resume(run)
end)

local function belongs_to(job, run)
  local owner = runs.of(job)
  while owner and owner ~= run do owner = owner.parent and runs.get(owner.parent) end
  return owner
end

-- Each returns true if the decision applied.
local decisions = {}

function decisions.approved(job)
  if job.why ~= 'approval' and job.why ~= 'lost' then return end
  job.gated, job.cleared = nil, true
  jobs.release(job)
  return true
end

local DENIALS = {
  approval = {'denied', 'A person denied this call, so it did not run.'},
  lost = {'unknown', 'The outcome of this call is unknown, and a person chose not to run it again.'},
  deferred = {'denied', 'A person denied this call.'},
}

function decisions.denied(job, args)
  local denial = DENIALS[job.why]
  if not denial then return end
  jobs.finish(job, denial[1], denial[2] .. (args.reason and ' Reason: ' .. args.reason or ''))
  return true
end

function decisions.completed(job, _, given)
  -- A webhook can answer before the tool that defers has returned.
  local early = job.state == 'running' and not job.gated
  if not (early or job.why == 'deferred' or job.why == 'lost' or job.why == 'sleep') then return end
  job.token = nil
  jobs.finish(job, nil, given[1], given[2])
  return true
end

function decisions.cancelled(job)
  if job.state == 'done' then return end
  jobs.cancel(job, 'A person cancelled this call.')
  return true
end

ops.decide = run_op(function(run, args, given)
  local job = jobs.get(args.call)
  if not job or job.slot == 'body' or not belongs_to(job, run) then return refuse('no_call') end
  if decisions[args.decision](job, args, given) then
    job.decisions = job.decisions or {}
    table.insert(save(job).decisions, {decision = args.decision, by = args.by, reason = args.reason, at = now})
    return
  end
  local last = job.decisions and job.decisions[#job.decisions]
  local same = last and last.decision == args.decision
  if same and (args.decision ~= 'completed' or jobs.fetch(job, 'out') == given[1]) then return end
  return refuse('conflict', last and last.decision .. ' by ' .. last.by or job.why or job.state)
end)

-- Calls that Redis has forgotten may have run, so a run that could repeat one waits for a person.
function runs.halt(run, reason)
  runs.pause(run, reason)
  run.halted = true
end

function hooks.rolled_back()
  for _, status in ipairs({'running', 'waiting', 'paused'}) do
    for _, id in ipairs(call('ZRANGE', prefix .. 'index:*:' .. status, 0, -1)) do
      if runs.get(id).unsafe then
        runs.halt(runs.get(id), 'Redis restarted and may have lost writes, so this run could repeat a ' ..
          'side effect. Check what its tools have done, then resume it.')
      end
    end
  end
end
