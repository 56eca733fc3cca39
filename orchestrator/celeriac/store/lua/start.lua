-- Starting a run. Its first turn is the body of a round with no members.

local MAX_DEPTH = 8

function runs.add_round(run, id, memo)
  local round = rounds.open(id, run.id)
  save(round).memo = memo
  jobs.create(round, 'body', {name = run.agent, queue = run.queue, safe = true})
  save(run).round, run.turn = id, call('RPUSH', prefix .. 'rounds:' .. run.id, id) - 1
  touched[run] = true
  return round
end

function runs.register(run, spec)
  call('HSETNX', prefix .. 'specs', run.spec, spec)
  call('HINCRBY', prefix .. 'spec_users', run.spec, 1)
  call('ZADD', prefix .. 'ids', 0, run.id)
end

-- given: the spec, the first message, the caller's context.
-- With `args.claim` it is a sub-agent, and that call waits for it.
function ops.start(args, given)
  if runs.get(args.id) then return refuse('exists') end
  local run, context = args.run, given[3]
  if args.claim then
    local job = jobs.claimed(args.claim)
    if not job then return refuse('stale') end
    local parent = runs.of(job)
    if (parent.depth or 0) >= MAX_DEPTH then return refuse('depth', tostring(MAX_DEPTH)) end
    holders.release(args.claim)
    jobs.move(job, 'waiting', 'agent')
    job.child, run.parent, run.call, run.depth = args.id, parent.id, job.id, (parent.depth or 0) + 1
    call('RPUSH', prefix .. 'children:' .. parent.id, args.id)
    context = call('GET', prefix .. 'shared:' .. parent.id) or ''
  end
  run.created, run.order = now, clock[1] .. string.format('%06d', clock[2])
  save(adopt('run:' .. args.id, 'run', run, {id = args.id}))
  runs.register(run, given[1])
  call('RPUSH', prefix .. 'log:' .. run.id, given[2])
  if context ~= '' then call('SET', prefix .. 'shared:' .. run.id, context) end
  rounds.arm(runs.add_round(run, args.round, {live = 0}))
  runs.set_status(run, 'running')
end
