-- A worker takes a job whose message it has.

local claims = require('claims')
local clock = require('clock')
local db = require('db')
local hooks = require('hooks')
local jobs = require('jobs')
local keys = require('keys')
local values = require('values')

local claim = ...
local now = clock.now

-- A job that has lost workers may be what kills them. So each process runs only a few such suspects
-- at once, and then only one, and the guilty job uses up its attempts without taking others along.
local SUSPECTS_AT_ONCE = {[2] = 16, [3] = 1}

local function pass_on(job, note)
  job.passes = (job.passes or 0) + 1
  jobs.postpone(job, math.min(2 ^ job.passes, 1000) * math.random(), note)
end

local function has_room_for_suspect(job, token)
  local id = token:match('^(%w+):')
  local claimant, still_running, most = claims.claimant(id), {}, SUSPECTS_AT_ONCE[job.losses]
  local count = 0
  for other, allows in pairs(claimant.suspects or {}) do
    if keys.claims(id):get(other) then still_running[other], count, most = allows, count + 1, math.min(most, allows) end
  end
  if count >= most then return false end
  still_running[token] = SUSPECTS_AT_ONCE[job.losses]
  claimant.suspects = still_running
  return true
end

-- Claims the job, or moves it elsewhere.
function claim.begin(job, args)
  if job.void and (tonumber(args.task:match('%.(%d+)$')) or 1) <= job.void then return end
  local cancelled = job.index and jobs.round(job).cancelled
  if cancelled then return jobs.cancel(job, cancelled) end
  if SUSPECTS_AT_ONCE[job.losses] and not has_room_for_suspect(job, args.token) then
    return pass_on(job, 'it has lost ' .. job.losses .. ' workers, and waits to run apart from others that did')
  end
  if not hooks.admit(job) then return end
  local queue = jobs.queue(job.queue)
  queue.taken = math.max(queue.taken, job.sent)
  job.worker, job.task, job.started, job.passes = args.worker, args.task, now, nil
  if not job.needs_approval then job.attempt = (job.attempt or 0) + 1 end
  claims.begin(job, args.token)
  if job.timeout then jobs.wake_at(job, now + job.timeout * 1000) end
end

-- What the claimant is told. The shape is `Granted` in ops.py, and its blobs are added to `blobs`.
function claim.grant(job, blobs)
  local grant = {
    scope = jobs.round(job).scope, name = job.name, kind = job.kind, attempt = job.attempt, failures = job.failures,
    needs_approval = job.needs_approval, cleared = job.cleared, safe = jobs.is_safe(job),
  }
  local named = {input = values.get(job, 'in')}
  grant.in_review, grant.shape = job.in_review, job.shape
  hooks.brief(job, grant, named)
  return {job.id, job.kind or 'call', grant, db.lay_out(named, blobs)}
end

function claim.take(args)
  local job, blobs = jobs.get(args.job), {}
  if job and job.state == 'queued' then claim.begin(job, args) end
  if job and job.token == args.token then return {granted = claim.grant(job, blobs)}, {blobs = blobs} end
end

-- The worker has no code for this job.
function claim.decline(args)
  local job = jobs.get(args.job)
  if job and job.state == 'queued' then
    pass_on(job, 'no worker on queue ' .. job.queue .. " has '" .. job.name .. "' yet")
  end
end

function claim.confirm(args)
  if not claims.job(args.claim) then return db.refuse('stale') end
end

function claim.revoke(args)
  local job = jobs.get(args.job)
  if job and job.index and job.kind ~= 'batch' then jobs.cancel(job, 'The call was revoked.') end
end
