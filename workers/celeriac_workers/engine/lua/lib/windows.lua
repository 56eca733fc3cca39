-- A round's members reach each queue through a window, so that a huge round cannot bury a small
-- one. The window doubles whenever workers empty it.

local chores = require('chores')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local rounds = require('rounds')
local sharing = require('sharing')

local windows = ...
windows.stage = 3
local FIRST_SIZE, LARGEST_SIZE = 32, 2048

local function line_of(round, queue)
  return 'window:' .. round.id .. ':' .. queue
end

local function window_of(job)
  local round = jobs.round(job)
  round.windows[job.queue] = round.windows[job.queue] or {size = FIRST_SIZE, out = 0, behind = 0}
  return round.windows[job.queue]
end

local function is_shared(job)
  local round = jobs.round(job)
  return round.share or round.priority or jobs.queue(job.queue).shared
end

function windows.send(job)
  if job.index then window_of(job).out = window_of(job).out + 1 end
  jobs.send(job)
end

function windows.enter(job)
  if is_shared(job) then return sharing.enter(job) end
  if not job.index then return jobs.send(job) end
  local round, window = jobs.round(job), window_of(job)
  if window.out < window.size and window.behind == 0 then
    window.out = window.out + 1
    return jobs.send(job)
  end
  jobs.hold(job, 'window', line_of(round, job.queue), job.index)
  window.behind = window.behind + 1
  if window.behind == 1 then keys.backlogs(job.queue):add(round.id, 0) end
end

-- The job, which is queued or behind its window, moves to `state`.
function windows.leave(job, state)
  if job.state == 'queued' then
    if jobs.queue(job.queue).shared then sharing.leave(job, state) end
    keys.sent(job.queue):remove(job.id)
  end
  if not job.index then return end
  local round = jobs.round(job)
  local window = round.windows[job.queue]
  if job.state ~= 'queued' then
    window.behind = window.behind - 1
    if window.behind == 0 then keys.backlogs(job.queue):remove(round.id) end
    return
  end
  window.out = window.out - 1
  if window.behind == 0 then return end
  if state == 'running' and window.out == 0 then window.size = math.min(window.size * 2, LARGEST_SIZE) end
  chores.add('windows', round.id)
end

function windows.attend(id)
  local round = rounds.get(id)
  for queue, window in pairs(round and not round.cancelled and round.windows or {}) do
    while window.behind > 0 and window.out < window.size do
      if db.is_overfull() then return chores.add('windows', id) end
      local next_up = jobs.first_in(line_of(round, queue), math.min(window.size - window.out, 250))
      if not next_up[1] then break end
      local onwards = is_shared(next_up[1]) and sharing.enter or windows.send
      for _, job in ipairs(next_up) do onwards(job) end
    end
  end
end
