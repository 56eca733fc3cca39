-- The rescuer: finds timers that are due, takes jobs back from dead workers, and re-sends lost messages.

local beat = require('beat')
local chores = require('chores')
local clock = require('clock')
local db = require('db')
local hooks = require('hooks')
local jobs = require('jobs')
local keys = require('keys')
local messages = require('messages')

local rescue = ...
local now = clock.now

local SWEEP_EVERY = 400
local UNCLAIMED = 2500   -- before an empty queue means that a message is lost
local OVERTAKEN = 10000  -- a message is lost too if one sent this much later was claimed
local BATCH = 500

local function resend(queue, sent_before)
  for _, id in ipairs(keys.sent(queue):first(BATCH, sent_before)) do
    if db.is_full() then return end
    local job = jobs.get(id)
    if job and job.state == 'queued' then jobs.send(job) else keys.sent(queue):remove(id) end
  end
end

-- Returns the queues whose depth the caller should ask its broker about.
local function sweep(args)
  if clock.since_tick() < SWEEP_EVERY then return end
  beat.check_all(clock.tick())
  messages.sweep_landings()
  local overdue = {}
  for _, name in ipairs(keys.queues():fields()) do
    resend(name, jobs.queue(name).taken - OVERTAKEN)
    if keys.sent(name):first(1, now - UNCLAIMED)[1] then overdue[#overdue + 1] = name end
  end
  hooks.sweep(args)
  return db.listed(overdue)
end

-- The caller fires the timers, each as an op of its own. Until it has, other rescuers leave them alone.
function rescue.survey(args)
  local overdue = sweep(args)
  local timers = keys.timers():first(BATCH, now)
  for _, name in ipairs(timers) do chores.put_off(name) end
  local first, times = keys.timers():first(1)
  return {overdue = overdue, next_timer = first[1] and (times[first[1]] - now) / 1000}
end

-- The broker says that this queue is empty.
function rescue.resend(args)
  resend(args.queue, now - UNCLAIMED)
end
