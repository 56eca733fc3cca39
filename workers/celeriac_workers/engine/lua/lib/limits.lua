-- Fleet-wide limits on how many jobs run at once, and how many start in a period. A key is a limit
-- of one. A job is admitted to all its limits at once, before its message goes out, so it waits in
-- Redis, and holds none while it waits for another. Its claim then keeps them until the code has
-- stopped.
--
-- Nothing is counted: `taken` holds who is inside, and `starts` who has started or is about to.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local places = require('places')
local windows = require('windows')

local limits = ...
limits.stage = 2
local now = clock.now

local NOT_YET = 9e15  -- the start time of a job that is on its way
local LOOK_AGAIN = 10000

local function line_of(name)
  return 'limit:' .. name
end

-- The settings of the newest job count for all, so that a deploy's new limit applies at once.
local function settings(limit, newest)
  local known = keys.limits():doc(limit.name) or keys.limits():put(limit.name, {places = 0})
  if newest or not (known.concurrency or known.rate) then
    known.concurrency, known.rate, known.period = limit.concurrency, limit.rate, limit.period
  end
  return known
end

-- Starts that have lapsed still count until `attend` removes them.
local function room(name, limit)
  local free = limit.concurrency and limit.concurrency - keys.taken(name):count() or math.huge
  return limit.rate and math.min(free, limit.rate - keys.starts(name):count()) or free
end

-- At a key, the first comes first.
local function place_for(job, limit)
  if not limit.is_key then return places.next(line_of(limit.name), job) end
  local known = settings(limit)
  known.places = known.places + 1
  return known.places
end

local function wait_at(job, limit)
  jobs.hold(job, limit.is_key and 'key' or 'limit', line_of(limit.name), place_for(job, limit))
  chores.add('limits', limit.name)
end

function limits.wait(job)
  for _, limit in ipairs(job.limits) do
    settings(limit, not job.sends)
    chores.add('limits', limit.name)
  end
  wait_at(job, job.limits[1])
end

-- Take a job's limits under its own id: while its message is out, or while others do its work.
function limits.take(job)
  for _, limit in ipairs(job.limits or {}) do
    settings(limit)
    keys.taken(limit.name):add(job.id, 0)
  end
  job.admitted = job.limits and true
end

local function admit(job)
  for _, limit in ipairs(job.limits) do
    if room(limit.name, settings(limit)) <= 0 then return wait_at(job, limit) end
  end
  limits.take(job)
  for _, limit in ipairs(job.limits) do
    if settings(limit).rate then keys.starts(limit.name):add(job.id, NOT_YET) end
  end
  windows.enter(job)
end

function limits.give_back(job)
  job.admitted = nil
  for _, limit in ipairs(job.limits) do
    keys.taken(limit.name):remove(job.id)
    keys.starts(limit.name):remove(job.id)
    chores.add('limits', limit.name)
  end
end

-- The claim with this token takes over from the admitted job. Returns the limits' names.
function limits.start(job, token)
  local names = {}
  for i, limit in ipairs(job.limits) do
    names[i] = limit.name
    keys.taken(limit.name):add(token, 0)
    if settings(limit).rate then keys.starts(limit.name):add(token, now) end
  end
  limits.give_back(job)
  return names
end

function limits.stop(name, token)
  keys.taken(name):remove(token)
  chores.add('limits', name)
end

-- A run whose data is lost must not keep a limit from others.
local function evict_missing(name)
  for _, holder in ipairs(keys.taken(name):first(200)) do
    if not holder:find(':') and not (jobs.get(holder) or {}).admitted then
      keys.taken(name):remove(holder)
      keys.starts(name):remove(holder)
    end
  end
end

-- Returns when the oldest start that still counts will lapse.
local function forget_old_starts(name, limit)
  local starts = keys.starts(name)
  local lapsed = starts:first(500, limit.rate and now - limit.period or nil)
  for _, token in ipairs(lapsed) do starts:remove(token) end
  db.spend(#lapsed / 5)
  local oldest, times = starts:first(1, NOT_YET - 1)
  return oldest[1] and times[oldest[1]] + (limit.period or 0)
end

function limits.attend(name, timed)
  local limit, line = keys.limits():doc(name), line_of(name)
  if not limit then return end
  if timed then evict_missing(name) end
  local next_look = (limit.rate or timed) and forget_old_starts(name, limit)
  while room(name, limit) > 0 do
    if db.is_overfull() then return chores.add('limits', name) end
    local next_up = jobs.first_in(line, math.min(room(name, limit), 100))
    if not next_up[1] then break end
    for _, job in ipairs(next_up) do admit(job) end
  end
  if keys.line(line):count() > 0 then
    next_look = math.min(next_look or math.huge, now + LOOK_AGAIN)
  else
    places.forget(line)
  end
  if not next_look and keys.taken(name):count() == 0 and keys.starts(name):count() > 0 then
    next_look = now + LOOK_AGAIN
  end
  if next_look then return chores.add_at(next_look, 'limits', name) end
  chores.clear('limits', name)
  if keys.taken(name):count() == 0 then keys.limits():remove(name) end
end
