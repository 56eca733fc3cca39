-- Reading runs, putting exported ones back, and deleting old ones.

-- Several read commands as one snapshot. Returns how many blobs each gave.
function ops.read(args)
  write_documents()
  local counts = {}
  for i, command in ipairs(args.commands) do
    local found = call(command[1], prefix .. command[2], unpack(command, 3))
    if type(found) ~= 'table' then found = {found and tostring(found)} end
    for _, item in ipairs(found) do attach(item) end
    counts[i] = #found
  end
  return {counts = listed(counts), now = now}
end

local function answer_of(run)
  return run.status == 'done' and call('HGET', prefix .. 'data:' .. run.round, 'answer')
end

ops.state = run_op(function(run)
  attach(answer_of(run))
  return {run = run}
end)

-- An export holds no claims, windows or timers, so open jobs start over from what it does hold.
local function revive(run)
  local round = save(rounds.get(run.round))
  local body = save(rounds.body(round))
  round.windows, round.armed = {}, nil
  body.state, body.why, body.due, body.token, body.draft = 'idle', nil, nil, nil, nil
  if ENDED[run.status] then return end
  for job in rounds.members(round) do
    save(job).token, job.permit, job.live = nil, nil, nil
    if job.key and job.state ~= 'done' then limits.join_line(job) end
    if job.state == 'waiting' then
      if job.due then jobs.wake_at(job, job.due) end
    elseif job.state ~= 'done' then
      local started = job.state == 'running'
      job.state, job.why, job.due = 'idle', nil, nil
      if started then jobs.lose(job) else jobs.move(job, 'held', 'halt') end
    end
  end
end

-- `args.writes` lists {command, key, count}, each taking that many blobs; each run's spec follows.
function ops.restore(args, given)
  if already_done(args.ids[1], args) then return end
  for _, id in ipairs(args.ids) do
    if runs.get(id) then return refuse('exists', id) end
  end
  local at = 0
  for _, write in ipairs(args.writes) do
    local values = {}
    for i = 1, write[3] do values[i] = given[at + i] end
    call_in_parts(write[1], prefix .. write[2], values)
    at = at + write[3]
  end
  for key, doc in pairs(loaded) do loaded[key] = doc or nil end  -- Pruned earlier in this batch.
  for i, id in ipairs(args.ids) do
    local run = runs.get(id)
    runs.register(run, given[at + i])
    runs.index(run, {'*', run.status})
    if ENDED[run.status] and not run.parent then call('ZADD', prefix .. 'ended', now, id) end
  end
  for _, id in ipairs(args.ids) do
    local run = runs.get(id)
    revive(run)
    if not ENDED[run.status] then
      if args.pause then runs.halt(run, args.pause) else reopen(run) end
    end
  end
  -- A sub-agent may have ended after its parent was read for the export.
  for _, id in ipairs(args.ids) do
    local run = runs.get(id)
    if ENDED[run.status] and runs.caller(run) then runs.finish(run, run.status, run.reason, answer_of(run)) end
  end
  mark_done(args.ids[1], args)
end

local function family(run, found)
  found[#found + 1] = run
  for _, id in ipairs(call('LRANGE', prefix .. 'children:' .. run.id, 0, -1)) do family(runs.get(id), found) end
  return found
end

local function delete(run)
  for _, id in ipairs(call('LRANGE', prefix .. 'rounds:' .. run.id, 0, -1)) do rounds.delete(rounds.get(id)) end
  runs.unindex(run)
  for _, key in ipairs({'index:*:*', 'index:' .. run.agent .. ':*', 'ids', 'ended'}) do
    call('ZREM', prefix .. key, run.id)
  end
  if call('HINCRBY', prefix .. 'spec_users', run.spec, -1) == 0 then
    call('HDEL', prefix .. 'spec_users', run.spec)
    call('HDEL', prefix .. 'specs', run.spec)
    call('DEL', prefix .. 'warming:' .. run.spec)
  end
  forget(run)
  for _, kind in ipairs({'run', 'log', 'inbox', 'events', 'rounds', 'children', 'shared'}) do
    call('UNLINK', prefix .. kind .. ':' .. run.id)
  end
end

local PRUNE_BATCH = 200

-- One batch of the top-level runs that ended `args.age` seconds ago or more, past the first
-- `args.skip`. A run goes with its sub-agents, and only if none of them is live.
function ops.prune(args)
  local ids = call('ZRANGE', prefix .. 'ended', 0, now - args.age * 1000, 'BYSCORE', 'LIMIT', args.skip, PRUNE_BATCH)
  local pruned = 0
  for _, id in ipairs(ids) do
    local members = family(runs.get(id), {})
    local goes = not args.status or members[1].status == args.status
    for _, run in ipairs(members) do goes = goes and ENDED[run.status] end
    if goes then
      for _, run in ipairs(members) do delete(run) end
      pruned = pruned + 1
    end
  end
  return {seen = #ids, pruned = pruned}
end

function hooks.sweep(args)
  if not args.retention then return end
  local rescuer = save(read('meta', 'rescuer'))
  local skip = rescuer.unprunable or 0
  local batch = ops.prune({age = args.retention, skip = skip})
  rescuer.unprunable = batch.seen > 0 and skip + batch.seen - batch.pruned or nil
end
