-- A claim is a worker process's right to run a job. Its token is CLAIMANT:SERIAL, and only the token
-- of a job's present claim may write. A claim outlasts that right: it holds the job's limits until
-- the code has stopped, or the process is gone.

local clock = require('clock')
local db = require('db')
local hooks = require('hooks')
local jobs = require('jobs')
local keys = require('keys')
local limits = require('limits')
local messages = require('messages')

local claims = ...
claims.stage = 1

local function claimant_of(token)
  return token:match('^(%w+):')
end

function claims.claimant(id)
  return keys.claimants():doc(id) or keys.claimants():put(id, {beat = clock.now})
end

-- The job, if this is its present claim.
function claims.job(claim)
  local job = jobs.get(claim.job)
  return job and job.token == claim.token and job or nil
end

-- A job's id and its limits, or '-' for a message that is no job.
function claims.held(token)
  return keys.claims(claimant_of(token)):get(token)
end

function claims.hold(token, held)
  local claimant = claimant_of(token)
  claims.claimant(claimant)
  keys.claims(claimant):set(token, held)
end

function claims.begin(job, token)
  local held = job.id
  if job.admitted then held = held .. ' ' .. table.concat(limits.start(job, token), ' ') end
  claims.hold(token, held)
  jobs.move(job, 'running')
  job.token = token
end

-- Tell the process that the job which it runs is no longer wanted. Until its code has stopped, it
-- also keeps the limits that others hold on its behalf.
function claims.stop(job)
  local held = claims.held(job.token)
  for _, name in ipairs(held and hooks.limits_above(job) or {}) do
    keys.taken(name):add(job.token, 0)
    held = held .. ' ' .. name
    claims.hold(job.token, held)
  end
  db.publish('claimant:' .. claimant_of(job.token), job.token)
end

-- The code has stopped. Returns the job, if the claim was its present one.
function claims.release(token)
  local all = keys.claims(claimant_of(token))
  local held = all:get(token)
  if not held then return end
  all:remove(token)
  local id, names = held:match('^(%S+)(.*)')
  for name in names:gmatch('%S+') do limits.stop(name, token) end
  local job = claims.job({job = id, token = token})
  if job then job.token = nil end
  return job
end

-- The process that has this claim is gone, or has forgotten it.
function claims.attend(token)
  local is_message, job = claims.held(token) == '-', claims.release(token)
  if job then jobs.lose(job) elseif is_message then messages.lose(token) end
end
