-- A claim's code has stopped: free its limits and, if the claim still stands, act on the verdict.

local claims = require('claims')
local clock = require('clock')
local jobs = require('jobs')
local values = require('values')

local settle = ...

local function verdict(act)
  return function(args)
    local job = claims.release(args.token)
    if job then act(job, args) end
  end
end

-- Ahead of `returned`, for a value that is too large for one step.
function settle.store_piece(args)
  local job = claims.job(args.claim)
  if job then values.set(job, args.value, args.piece, args.number) end
end

settle.returned = verdict(function(job, args)
  values.set(job, 'out', args.output)
  if args.media then values.set(job, 'media', args.media) end
  job.size, job.media = args.output_size, args.media_size
  jobs.finish(job)
end)

settle.failed = verdict(function(job, args)
  if jobs.is_overdue(job) then return jobs.time_out(job, jobs.is_safe(job)) end  -- The pool interrupted it.
  if args.traceback then values.set(job, 'traceback', args.traceback) end
  if args.retry then return jobs.retry_or_finish(job, args.failure, args.error) end
  jobs.finish(job, args.failure, args.error)
end)

settle.again = verdict(function(job, args)
  if args.counts then job.failures = (job.failures or 0) + 1 end
  if args.new_input then values.set(job, 'in', args.new_input) end
  job.keeps_task = true
  jobs.postpone(job, args.delay * 1000, args.note)
end)

settle.wait = verdict(function(job, args)
  if args.why == 'approval' and not job.needs_approval then
    -- The worker's version of the tool asks for approval, and the orchestrator's did not.
    job.attempt, job.needs_approval = job.attempt > 1 and job.attempt - 1 or nil, true
  end
  jobs.wait(job, args.why)
  job.fallback, job.keeps_task = args.fallback, true
  if args.delay then jobs.wake_at(job, clock.now + args.delay * 1000) end
end)

settle.cleared = verdict(function(job)
  job.needs_approval, job.cleared, job.keeps_task = nil, true, true
  jobs.release(job)
end)

settle.lost = verdict(function(job)
  jobs.lose(job)
end)
