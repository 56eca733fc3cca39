-- A worker takes a job. The token rises with each claim that the holder makes, and only the
-- token of the job's present claim may write.

-- A job that has lost two workers may be what kills them. Each process runs one such suspect at
-- a time, so the guilty one uses up its attempts without taking the others along.
local SUSPECT_AFTER = 2

function holders.claims(id)
  return prefix .. 'claims:' .. id
end

function holders.get(id)
  return read('holders', id) or save(adopt('holders', id, {beat = now}))
end

-- The job, if `args` carries its present claim.
function jobs.claimed(args)
  local job = jobs.get(args.job)
  return job and job.token == args.token and job or nil
end

local function pass_on(job, note)
  job.passes = (job.passes or 0) + 1
  jobs.postpone(job, math.min(2 ^ job.passes, 1000) * math.random(), note)
end

local function begin(job, args)
  local holder = holders.get(args.holder)
  if job.slot ~= 'body' and (job.losses or 0) >= SUSPECT_AFTER then
    if holder.suspect and call('HEXISTS', holders.claims(args.holder), holder.suspect) == 1 then
      return pass_on(job, 'lost two workers; waits to run apart from others that did')
    end
    save(holder).suspect = args.token
  end
  local queue = jobs.queue(job.queue)
  if job.sent > queue.taken then save(queue).taken = job.sent end

  call('HSET', holders.claims(args.holder), args.token, cjson.encode(limits.start(job, args.token)))
  job.worker, job.task, job.started, job.passes = args.worker, args.task, now, nil
  if not job.gated then job.attempt = (job.attempt or 0) + 1 end
  jobs.move(job, 'running')
  job.holder, job.token = args.holder, args.token
  if job.timeout then jobs.wake_at(job, now + job.timeout * 1000) end
end

function ops.claim(args)
  local job = jobs.get(args.job)
  if job and job.state == 'queued' and hooks.admit(job) then begin(job, args) end
  if not jobs.claimed(args) then return refuse('stale') end
  local scope = rounds.get(job.round).scope
  attach(jobs.fetch(job, 'in'))
  attach(job.shared and call('GET', prefix .. 'shared:' .. scope))
  local grant = {
    scope = scope, name = job.name, attempt = job.attempt or 0, failures = job.failures,
    created = job.created, gated = job.gated, cleared = job.cleared, safe = job.safe or job.gated,
  }
  hooks.brief(job, grant)
  return grant
end

-- The worker that got the message has no code for this job.
function ops.decline(args)
  local job = jobs.get(args.job)
  if job and job.state == 'queued' then
    pass_on(job, 'no worker on queue ' .. job.queue .. " has '" .. job.name .. "' yet")
  end
end

-- A write for WAIT to follow: once replicas have it, they have the claim as well.
function ops.confirm(args)
  local job = jobs.claimed(args)
  if not job then return refuse('stale') end
  save(job)
end
