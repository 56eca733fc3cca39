-- What the fleet knows of the API. An account is a credential with a model, which is what the API
-- limits. Only a worker knows which credential it will use, so while any account of a model is
-- limited or unknown, that model is `watched`, and each of its turns asks before it sends.
--
-- The API's limits are token buckets, which its headers describe. Each has a copy here. A turn pays
-- what a typical one costs before it sends, and settles the difference afterwards.

local chores = require('chores')
local claims = require('claims')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local places = require('places')

local accounts = ...
accounts.stage = 2
local now = clock.now

local FACTS_LAST = 86400000  -- Platforms gain features.
local MINUTE = 60000         -- A bucket fills in this long.
local UNLIMITED_FOR = 600000 -- after a reply that named no limits
local PROBES, PROBES_LAST = 4, 3000
-- What stays in a bucket: so many milliseconds of filling, and so many of the largest recent requests.
local MARGIN, SPARE_REQUESTS, SPARE_AT_FIRST = 100, 4, 16
local SAMPLES = 10           -- of which a typical request is the running mean
local ROUNDING = {requests = 1, input = 1000, output = 1000}

local function model_doc(name)
  return keys.models():doc(name) or keys.models():put(name, {})
end

function accounts.brief(run, grant)
  local known = run.config.model and keys.models():doc(run.config.model) or {}
  grant.watched = (known.watched_until or 0) > now or (known.unlimited_until or 0) <= now
  grant.facts = (known.facts_until or 0) > now and known.facts or nil
end

function accounts.learn(args)
  local known = model_doc(args.model)
  if (known.facts_until or 0) <= now then known.facts, known.facts_until = {}, now + FACTS_LAST end
  known.facts[args.address] = args.facts
end

local function open(id)
  local account = keys.accounts():doc(id) or keys.accounts():put(id, {cools_until = 0, at = now, used = now})
  for _, bucket in pairs(account.buckets or {}) do
    bucket.level = math.min(bucket.level + bucket.limit * (now - account.at) / MINUTE, bucket.limit)
  end
  account.at = now
  return account
end

-- When the next request may go. Until a reply has told the limits, only a few do.
local function free_at(account)
  local time = account.cools_until
  if not account.buckets then
    return math.max(time, (account.probes or 0) >= PROBES and account.probed + PROBES_LAST or 0)
  end
  for _, bucket in pairs(account.buckets) do
    local requests = (bucket.samples or 0) < SAMPLES and SPARE_AT_FIRST or SPARE_REQUESTS
    local spare = math.min(bucket.limit * MARGIN / MINUTE + requests * bucket.largest, bucket.limit / 4)
    local wanted = math.min(bucket.typical + spare, bucket.limit)
    if bucket.level < wanted then
      time = math.max(time, now + math.ceil((wanted - bucket.level) * MINUTE / bucket.limit))
    end
  end
  return time
end

local function pay(account, job)
  job.paid, account.used = {}, now
  if not account.buckets then
    account.probes, account.probed = (account.probes or 0) % PROBES + 1, now
  end
  for name, bucket in pairs(account.buckets or {}) do
    bucket.level, job.paid[name] = bucket.level - bucket.typical, bucket.typical
  end
end

-- The headers of a reply. With no `limits`, there were none, or there was no reply.
function accounts.observe(args)
  local account, known, job = open(args.account), model_doc(args.model), claims.job(args.claim)
  chores.add('accounts', args.account)
  if not args.answered then
    account.probes = nil
    return
  end
  account.buckets = account.buckets or {}
  if next(args.limits) then known.watched_until = math.max(known.watched_until or 0, now + MINUTE) end
  known.unlimited_until = not (next(args.limits) or next(account.buckets)) and now + UNLIMITED_FOR or nil
  for name, seen in pairs(args.limits) do
    local bucket = account.buckets[name]
    if not bucket then  -- The other first requests may not show in what remains.
      bucket = {typical = seen.guess, largest = seen.guess}
      bucket.level = seen.remaining - ((account.probes or 1) - 1) * seen.guess
      if job and job.paid and name ~= 'output' then job.paid[name] = seen.guess end
    elseif not bucket.samples then
      bucket.largest, bucket.typical = math.max(bucket.largest, seen.guess), (bucket.typical + seen.guess) / 2
    end
    -- It shows less if others use the account too. It can show more only by being out of date.
    bucket.limit, bucket.level = seen.limit, math.min(bucket.level, seen.remaining + ROUNDING[name])
    account.buckets[name] = bucket
  end
end

-- The turn's attempt is over. Reading the cache does not count against the limits.
function accounts.settle(job)
  local usage, paid = job.reported, job.paid
  job.paid = nil
  if not (usage and keys.accounts():doc(job.account)) then return end
  local input = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
  local cost = {requests = 1, input = input, output = usage.output_tokens or 0}
  for name, bucket in pairs(open(job.account).buckets or {}) do
    bucket.level = bucket.level + (paid[name] or bucket.typical) - cost[name]
    bucket.largest = math.max(bucket.largest * 0.99, cost[name])
    bucket.samples = math.min((bucket.samples or 0) + 1, SAMPLES)
    bucket.typical = bucket.typical + (cost[name] - bucket.typical) / bucket.samples
  end
  chores.add('accounts', job.account)
end

function accounts.cool_down(args)
  local account, known, job = open(args.account), model_doc(args.model), claims.job(args.claim)
  account.cools_until = math.max(account.cools_until, math.ceil(now + args.delay * 1000))
  known.watched_until = math.max(known.watched_until or 0, account.cools_until)
  if job then job.account = args.account end
  chores.add('accounts', args.account)
end

-- True if the turn may send. If not, it waits in the account's line, and its claim is settled.
function accounts.enter(args)
  local job, line = claims.job(args.claim), 'account:' .. args.account
  local account = open(args.account)
  chores.add('accounts', args.account)
  if job and job.paid and job.account == args.account and account.cools_until <= now then return true end
  if job then job.account, job.paid = args.account, nil end
  if job and free_at(account) <= now and keys.line(line):count() == 0 then
    pay(account, job)
    return true
  end
  claims.release(args.claim.token)
  if job then
    job.keeps_task = true
    jobs.hold(job, 'api', line, places.next(line, job))
  end
  return false
end

-- Someone has resumed the run of this turn, perhaps with a new key or a raised limit.
function accounts.lift(job)
  local account = job.account and keys.accounts():doc(job.account)
  if account then
    account.cools_until = 0
    chores.add('accounts', job.account)
  end
  if job.why == 'timer' or job.why == 'tenant' then jobs.release(job) end
end

function accounts.attend(id)
  local account, line = open(id), 'account:' .. id
  while free_at(account) <= now do
    if db.is_overfull() then return chores.add('accounts', id) end
    local job = jobs.first_in(line, 1)[1]
    if not job then break end
    pay(account, job)
    jobs.release(job)
  end
  if keys.line(line):count() > 0 then return chores.add_at(free_at(account), 'accounts', id) end
  places.forget(line)
  local stale_at = math.max(account.cools_until, account.used + MINUTE)
  if now < stale_at then return chores.add_at(stale_at, 'accounts', id) end
  chores.clear('accounts', id)
  keys.accounts():remove(id)
end
