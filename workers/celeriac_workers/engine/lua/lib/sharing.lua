-- A broker's queue is first come, first served. So while jobs with a priority or a tenant use one, only
-- a few messages are let into it, and the other jobs wait in a line here, in the order of places.lua.
-- A fleet with neither never comes here.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local places = require('places')
local windows = require('windows')

local sharing = ...
sharing.stage = 3
local now = clock.now

local SMALLEST, LARGEST = 8, 1024
local LASTS = 30000     -- after the last such job, and after the last of a higher priority
local NEWCOMER_LASTS = 2000
local SLOW_CLAIM = 50   -- A message that waited longer shows that there were too many.
local out = {}

local function line_of(name)
  return 'share:' .. name
end

local function count_out(name, more)
  out[name] = (out[name] or keys.sent(name):count()) + more
  return out[name]
end

local function let_out(job, state)
  state.lowest = math.min(state.lowest, places.priority(job))
  count_out(job.queue, 1)
  windows.send(job)
end

-- While a higher priority is about, or a tenant with little to do, the window is at its smallest. So
-- workers take in no more than they can soon finish, and have room when that one comes again.
local function room(name, state, priority)
  local yields = (priority < state.highest and now < state.highest_until) or now < (state.newcomer_until or 0)
  return state.recall and 0 or (yields and SMALLEST or state.size) - count_out(name, 0)
end

function sharing.enter(job)
  local queue, round, priority = jobs.queue(job.queue), jobs.round(job), places.priority(job)
  local state = queue.shared
  if not state then
    state = {size = SMALLEST, lowest = 0, highest = priority, highest_until = 0, ends = 0}
    queue.shared, state.recall = state, count_out(job.queue, 0) > SMALLEST or nil
  end
  if round.share or round.priority then state.ends = now + LASTS end
  if count_out(job.queue, 0) == 0 then state.lowest = priority end
  -- Nobody gives way to a job that stands alone, such as a batch's poll. Its place in the line is enough.
  if not round.disposable then
    if priority >= state.highest or now >= state.highest_until then
      state.highest, state.highest_until = priority, now + LASTS
    end
    if priority > state.lowest then state.recall = true end
  end
  local line = line_of(job.queue)
  if not state.waiting and room(job.queue, state, priority) > 0 then return let_out(job, state) end
  local place = places.next(line, job)
  if state.waiting and not job.index and place <= places.head(line, priority) + 1 then
    state.newcomer_until = now + NEWCOMER_LASTS
  end
  jobs.hold(job, 'share', line, place)
  state.waiting = true
  chores.add('sharing', job.queue)
end

-- A queued job moves to `state`.
function sharing.leave(job, state)
  local shared, left = jobs.queue(job.queue).shared, count_out(job.queue, -1)
  if not shared.waiting then return end
  if state == 'running' and now - job.sent > SLOW_CLAIM then
    shared.size = math.max(shared.size - 1, SMALLEST)
  elseif state == 'running' and left == 0 then
    shared.size = math.min(shared.size * 2, LARGEST)
  end
  chores.add('sharing', job.queue)
end

-- The jobs that are out go back to the head of the line, and their messages become void.
local function recall(name, state)
  repeat
    if db.is_overfull() then return false end
    local ids = keys.sent(name):first(100)
    for _, id in ipairs(ids) do
      local job = jobs.get(id)
      if job and job.state == 'queued' then
        job.void = jobs.task_number(job)
        jobs.hold(job, 'share', line_of(name), places.head(line_of(name), places.priority(job)) - 1)
      else
        keys.sent(name):remove(id)
      end
    end
  until not ids[1]
  out[name], state.recall, state.lowest = 0, nil, state.highest
  return true
end

function sharing.attend(name)
  local queue, line = jobs.queue(name), line_of(name)
  local state = queue.shared
  if not state then return end
  if state.recall and not recall(name, state) then return chores.add('sharing', name) end
  while true do
    if db.is_overfull() then return chores.add('sharing', name) end
    local head = jobs.first_in(line, 1)[1]
    if not head then break end
    local count = math.min(room(name, state, places.priority(head)), 100)
    if count <= 0 then return end
    for _, job in ipairs(jobs.first_in(line, count)) do
      if room(name, state, places.priority(job)) <= 0 then return end
      let_out(job, state)
    end
  end
  state.waiting = nil
  places.forget(line)
  if now >= state.ends then queue.shared = nil end
end
