-- Turns that go through the Message Batches API. Such a turn hands in its request and waits. A batch is a
-- job that stands alone, whose round holds its state: it submits the requests, polls, and delivers each
-- result to its turn, which then goes out again with that as its reply. `economy/` is the other half.

local budget = require('budget')
local claims = require('claims')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local rounds = require('rounds')
local runs = require('runs')
local tenants = require('tenants')
local values = require('values')

local batches = ...
local now = clock.now

-- A batch takes requests until none has come for a while, or until it is this old or large. The API
-- takes 256 MB, which would be a lot for a worker to hold.
local QUIET, LONGEST_GATHERING = 500, 30000
local MOST_REQUESTS, MOST_BYTES = 100000, 64000000

local function gathering(args, size)
  local id = keys.gathering():get(args.group)
  local round = id and rounds.get(id)
  if round and round.batch.size < MOST_REQUESTS and round.batch.bytes + size <= MOST_BYTES then return round end
  round = rounds.create(args.round, {scope = 'batch', root = args.round .. '-0', batch = args.batch})
  round.batch.group, round.batch.size, round.batch.bytes, round.batch.dropped = args.group, 0, 0, 0
  keys.gathering():set(args.group, round.id)
  jobs.postpone(rounds.add(round, args.member, ''), QUIET)
  return round
end

function batches.add(args)
  local job = claims.release(args.claim.token)
  local run = job and runs.of(job)
  if not run then return end
  local round = gathering(args, #args.request)
  local batch = round.batch
  local place = batch.size .. ''
  batch.size, batch.bytes, batch.added = batch.size + 1, batch.bytes + #args.request, now
  keys.requests(round.id):set(place, args.request)
  -- Enough to count its cost, even if its run is deleted meanwhile.
  keys.batched(round.id):put(place, {job = job.id, agent = run.agent, tenant = run.tenant, share = run.config.share})
  job.batch, job.place, job.facts, job.keeps_task = round.id, place, args.facts, true
  jobs.wait(job, 'batch')
end

-- A batch is never given up, since it may have been paid for.
function batches.admit(job)
  local round = jobs.round(job)
  local group = round.batch.group
  job.losses = nil
  if keys.gathering():get(group) ~= round.id then return true end
  if now - round.batch.added < QUIET and now - job.created < LONGEST_GATHERING then
    return jobs.postpone(job, round.batch.added + QUIET - now)
  end
  keys.gathering():remove(group)
  return true
end

-- The turn no longer waits for its reply. The API can cancel only a whole batch, after which the others
-- are sent again, so that is done once half are dropped.
function batches.drop(job)
  local round = rounds.get(job.batch)
  if round then
    local batch, keeper = round.batch, jobs.at(round, 0)
    keys.requests(round.id):remove(job.place)
    if batch.tried_at then
      local root = runs.root(runs.of(job))
      root.dropped_from = root.dropped_from or {}
      root.dropped_from[round.id] = true
    else
      keys.batched(round.id):remove(job.place)
    end
    batch.dropped = batch.dropped + 1
    if batch.dropped * 2 >= batch.size and batch.api_id and keeper.why == 'timer' then jobs.release(keeper) end
  end
  job.batch, job.place = nil, nil
end

local function claimed(write)
  return function(args)
    local job = claims.job(args.claim)
    if not job then return db.refuse('stale') end
    return write(jobs.round(job), args)
  end
end

-- Before a request that makes the batch, and after one that surely has not.
batches.try = claimed(function(round, args)
  round.batch.tried_at, round.batch.count = args.count and now, args.count
end)

batches.record = claimed(function(round, args)
  round.batch.api_id = args.api_id
  keys.requests(round.id):delete()
end)

local function deliver(round, place, usage, reply)
  local member = keys.batched(round.id):doc(place)
  if not member then return end
  keys.batched(round.id):remove(place)
  local job = jobs.get(member.job)
  local run = job and runs.of(job)
  if run and next(usage) then
    runs.will_change(run)
    budget.spend(run, job, usage, {})
  end
  if next(usage) then
    tenants.spend({agent = member.agent, tenant = member.tenant, config = {share = member.share}}, usage, {})
  end
  if not (job and job.batch == round.id and job.place == place) then return end
  values.set(job, 'reply', reply)
  job.batch, job.place, job.replied = nil, nil, true
  jobs.release(job)
end

batches.deliver = claimed(function(round, args)
  for i, place in ipairs(args.places) do deliver(round, place .. '', args.usages[i], args.replies[i]) end
end)

function batches.forget(round)
  keys.requests(round.id):delete()
  keys.batched(round.id):delete()
end
