-- What the fleet knows of the API. An account is a credential with a model, which is what the API
-- limits. Only a worker knows which credential it will use, so while any account of a model is
-- limited, that model is `watched`, and each of its turns asks before it sends.

local chores = require('chores')
local claims = require('claims')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')

local accounts = ...
accounts.stage = 2
local now = clock.now

local FACTS_LAST = 86400000  -- Platforms gain features.

local function model_doc(name)
  return keys.models():doc(name) or keys.models():put(name, {})
end

function accounts.brief(run, grant)
  local known = run.config.model and keys.models():doc(run.config.model)
  if not known then return end
  grant.watched = (known.watched_until or 0) > now
  grant.facts = (known.facts_until or 0) > now and known.facts or nil
end

function accounts.learn(args)
  local known = model_doc(args.model)
  if (known.facts_until or 0) <= now then known.facts, known.facts_until = {}, now + FACTS_LAST end
  known.facts[args.address] = args.facts
end

function accounts.cool_down(args)
  local account = keys.accounts():doc(args.account) or keys.accounts():put(args.account, {cools_until = 0})
  local known, job = model_doc(args.model), claims.job(args.claim)
  account.cools_until = math.max(account.cools_until, math.ceil(now + args.delay * 1000))
  known.watched_until = math.max(known.watched_until or 0, account.cools_until)
  if job then job.account = args.account end
  chores.add('accounts', args.account)
end

-- True if the turn may send. If not, it waits in the account's line, and its claim is settled.
function accounts.enter(args)
  local account, job = keys.accounts():doc(args.account), claims.job(args.claim)
  if job and not (account and account.cools_until > now) then return true end
  claims.release(args.claim.token)
  if job then
    job.account, job.keeps_task = args.account, true
    jobs.hold(job, 'api', 'account:' .. args.account, job.created)
    chores.add('accounts', args.account)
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
  if job.why == 'timer' then jobs.release(job) end
end

function accounts.attend(id)
  local account, line = keys.accounts():doc(id), 'account:' .. id
  if account and account.cools_until > now then return chores.add_at(account.cools_until, 'accounts', id) end
  repeat
    if db.is_overfull() then return chores.add('accounts', id) end
    local woken = jobs.first_in(line, 50)
    for _, job in ipairs(woken) do jobs.release(job) end
  until not woken[1]
  chores.clear('accounts', id)
  keys.accounts():remove(id)
end
