-- A turn's writes. Each carries the turn's claim, so a worker that was replaced changes nothing.

local function turn_op(write)
  return function(args, given)
    local job = jobs.claimed(args.claim)
    if not job then return refuse('stale') end
    return write(runs.of(job), save(job), args, given)
  end
end

local function add_usage(total, usage, minus)
  for name, amount in pairs(usage) do total[name] = (total[name] or 0) + amount - (minus[name] or 0) end
  return total
end

-- `args.usage` is the attempt's total so far, and `args.serial` counts its reports, so a report
-- that arrives twice counts once.
local function report(run, job, args)
  if args.serial <= (job.serial or 0) then return end
  local before = job.reported or {}
  job.serial, job.reported = args.serial, args.usage
  job.usage = add_usage(job.usage or {}, args.usage, before)
  local payer = run
  while payer do
    add_usage(save(payer).usage, args.usage, before)
    payer = payer.parent and runs.get(payer.parent)
  end
  for name, amount in pairs(add_usage({}, args.usage, before)) do
    if amount ~= 0 then runs.count('usage|' .. name .. '|' .. run.agent, amount) end
  end
  if args.text ~= '' then runs.emit(run, {type = 'text', text = args.text}) end
  runs.cache_is_warm(run)
end

local function drop_draft(job)
  local draft = job.draft and rounds.get(job.draft)
  job.draft = nil
  if draft then
    rounds.cancel(draft, 'The reply was discarded.')
    rounds.delete(draft)
  end
end

-- However an attempt ends without storing its reply, its early calls and its text are withdrawn.
function runs.turn_moved(run, job)
  drop_draft(job)
  if job.serial and job.state ~= 'done' then runs.emit(run, {type = 'discarded'}) end
  job.serial, job.reported = nil, nil
end

-- Store the user message that is about to be sent: the round's results and `args.inbox` messages.
ops.append = turn_op(function(run, job, args, given)
  if call('LLEN', prefix .. 'log:' .. run.id) ~= args.at then return end
  call('RPUSH', prefix .. 'log:' .. run.id, given[1])
  call('LTRIM', prefix .. 'inbox:' .. run.id, args.inbox, -1)
  save(rounds.get(job.round)).ungathered = nil
end)

ops.stream = turn_op(report)

-- Start read-only calls in the next round, which cannot finish until `commit` seals it.
ops.extend = turn_op(function(run, job, args, given)
  job.draft = args.round
  rounds.add(rounds.open(args.round, run.id), args.members, given)
end)

-- Store the reply, then send its calls. given: the reply, the plan, a correction for Claude, the
-- answer, then the members' inputs.
ops.commit = turn_op(function(run, job, args, given)
  report(run, job, args)
  if job.draft == args.round then job.draft = nil end
  holders.release(args.claim)
  job.ended, job.stop, job.model = now, args.stop, args.model
  jobs.move(job, 'done')

  local log = prefix .. 'log:' .. run.id
  local round = runs.add_round(run, args.round, args.memo)
  round.reply_at = call('LLEN', log)
  for _, message in ipairs({given[1], given[3]}) do
    if message ~= '' then call('RPUSH', log, message) end
  end
  runs.emit(run, {type = 'reply', turn = run.turn, stop_reason = args.stop, calls = #args.members})
  if given[2] ~= '' then
    call('HSET', prefix .. 'data:' .. round.id, 'plan', given[2])
    round.ungathered = true
    rounds.add(round, args.members, given, 4)
  end
  if given[4] == '' or call('EXISTS', prefix .. 'inbox:' .. run.id) == 1 then return rounds.arm(round) end
  call('HSET', prefix .. 'data:' .. round.id, 'answer', given[4])
  runs.finish(run, 'done', nil, given[4])
end)

-- Pause or fail. The turn stays in place, so that `resume` can take it again.
ops.halt = turn_op(function(run, job, args)
  holders.release(args.claim)
  jobs.put(job, 'in', '')
  jobs.move(job, 'idle')
  if args.status == 'paused' then runs.pause(run, args.reason) else runs.finish(run, 'failed', args.reason) end
end)

function ops.cool_down(args)
  local cooldown = read('meta', 'cooldown') or adopt('meta', 'cooldown', {ends = 0})
  save(cooldown).ends = math.max(cooldown.ends, now + args.delay * 1000)
end

function ops.progress(args)
  local job = jobs.claimed(args.claim)
  if not job or job.progress == args.message then return end
  save(job).progress = args.message
  runs.emit(runs.of(job), {type = 'call_progress', call_id = job.id, name = job.name, message = args.message})
end
