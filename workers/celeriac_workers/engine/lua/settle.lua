-- A holder's code has stopped: free its limits and, if its claim still stands, act on its verdict.

-- Ends the claim, and returns the job if the claim was the present one.
function holders.release(args)
  local hold = call('HGET', holders.claims(args.holder), args.token)
  if not hold then return end
  call('HDEL', holders.claims(args.holder), args.token)
  hold = cjson.decode(hold)
  limits.stop(hold)
  local job = jobs.claimed({job = hold.job, token = args.token})
  if job then job.token, job.holder = nil, nil end
  return job
end

local verdicts = {}

function verdicts.returned(job, _, given)
  jobs.finish(job, nil, given[1], given[2])
end

function verdicts.failed(job, verdict, given)
  if job.due and job.due <= now then return jobs.time_out(job) end  -- The pool interrupted it.
  if verdict.retry then return jobs.retry_or_finish(job, verdict.failure, given[1], given[2]) end
  jobs.finish(job, verdict.failure, given[1], nil, given[2])
end

function verdicts.again(job, verdict, given)
  if verdict.counts then job.failures = (job.failures or 0) + 1 end
  if given[1] then jobs.put(job, 'in', given[1]) end
  jobs.postpone(job, verdict.delay * 1000, verdict.note)
end

function verdicts.wait(job, verdict)
  if verdict.why == 'approval' and not job.gated then
    -- The worker's version of the tool asks for approval, and the orchestrator's did not.
    job.attempt, job.gated = job.attempt > 1 and job.attempt - 1 or nil, true
  end
  jobs.move(job, 'waiting', verdict.why)
  job.fallback = verdict.fallback
  if verdict.due or verdict.delay then jobs.wake_at(job, verdict.due or now + verdict.delay * 1000) end
end

function verdicts.cleared(job)
  job.gated, job.cleared = nil, true
  jobs.release(job)
end

verdicts.lost = jobs.lose

function ops.settle(args, given)
  local job = holders.release(args)
  if not job then return refuse('stale') end
  verdicts[args.verdict.type](job, args.verdict, given)
end
