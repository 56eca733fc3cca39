-- The rescuer: finds timers that are due, takes jobs back from dead workers, and re-sends lost messages.
-- One process does that, and the others only watch it. Two at once would do no harm.

local beat = require('beat')
local chores = require('chores')
local clock = require('clock')
local db = require('db')
local hooks = require('hooks')
local jobs = require('jobs')
local keys = require('keys')
local messages = require('messages')
local upkeep = require('upkeep')

local rescue = ...
local now = clock.now

local LATE = 1000        -- before another process takes over from one that is still connected
local CALM = 3000        -- without work, before the fleet counts as quiet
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
local function sweep(args, state)
  if clock.since_tick() < upkeep.BUSY_PACE and now < (state.verdict_at or math.huge) then return end
  local busy
  busy, state.verdict_at = beat.check_all(clock.tick())
  messages.sweep_landings()
  local overdue = {}
  for _, name in ipairs(keys.queues():fields()) do
    resend(name, jobs.queue(name).taken - OVERTAKEN)
    if jobs.queue(name).shared then chores.add('sharing', name) end
    busy = busy or jobs.queue(name).taken > now - CALM or keys.sent(name):first(1)[1]
    if keys.sent(name):first(1, now - UNCLAIMED)[1] then overdue[#overdue + 1] = name end
  end
  state.quiet = not (hooks.sweep(args) or busy) or nil
  return db.listed(overdue)
end

local function pace(state)
  return state.quiet and upkeep.QUIET_PACE or upkeep.BUSY_PACE
end

-- The caller fires the timers, each as an op of its own.
function rescue.survey(args)
  local state = upkeep.state()
  if state.by and state.by ~= args.claimant and now < state.next_look + LATE and beat.is_alive(state.by) then
    return {wait = pace(state) / 1000}
  end
  state.by = args.claimant
  local overdue = sweep(args, state)
  for _, name in ipairs(keys.timers():first(BATCH, now)) do chores.put_off(name) end
  local first, times = keys.timers():first(1)
  state.next_look = math.min(
    now + pace(state) - clock.since_tick(), state.verdict_at or math.huge, times[first[1] or ''] or math.huge
  )
  return {elected = true, overdue = overdue, wait = (state.next_look - now) / 1000}
end

-- The broker says that this queue is empty.
function rescue.resend(args)
  resend(args.queue, now - UNCLAIMED)
end

-- From the next sweep on, all that were sent until now count as overtaken.
function rescue.resend_all(name)
  if keys.sent(name):first(1)[1] then jobs.queue(name).taken = now + OVERTAKEN end
end
