-- An entry of the prompt cache can be read only once the reply that writes it has begun. So one
-- sub-agent goes first, and its siblings wait in a line until it has.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')

local warming = ...
warming.stage = 2
local now = clock.now

local PATIENCE, CACHE_LIFETIME = 10000, 240000

local function set(spec, state)
  keys.warming():put(spec, state)
  chores.add('warming', spec)
end

function warming.admit(run, job)
  local spec = run.config.spec
  local state = keys.warming():doc(spec)
  if not state or state.ends <= now then
    set(spec, {by = run.id, ends = now + PATIENCE})
  elseif state.by and state.by ~= run.id then
    return jobs.hold(job, 'cache', 'cache:' .. spec, now)
  end
  return true
end

function warming.finish(run)
  local state = keys.warming():doc(run.config.spec)
  if not state or state.by then set(run.config.spec, {ends = now + CACHE_LIFETIME}) end
end

-- The run will send no request for now.
function warming.leave(run)
  local state = keys.warming():doc(run.config.spec)
  if state and state.by == run.id then set(run.config.spec, {by = run.id, ends = now}) end
end

function warming.attend(spec)
  local state, line = keys.warming():doc(spec), 'cache:' .. spec
  if not state or state.ends <= now then
    local heir = jobs.first_in(line, 1)[1]
    if not heir then
      chores.clear('warming', spec)
      return keys.warming():remove(spec)
    end
    state = keys.warming():put(spec, {by = jobs.round(heir).scope, ends = now + PATIENCE})
    jobs.release(heir)
  end
  chores.add_at(state.ends, 'warming', spec)
  while not state.by do
    if db.is_overfull() then return chores.add('warming', spec) end
    local woken = jobs.first_in(line, 50)
    if not woken[1] then return end
    for _, job in ipairs(woken) do jobs.release(job) end
  end
end
