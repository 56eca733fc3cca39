-- Where a run is listed. Take it out before its status or `asks` changes, and put it back after.

local clock = require('clock')
local keys = require('keys')
local runs = require('runs')

local indexes = ...
local NEEDS_PERSON = 4e15  -- above any start time in microseconds

local function each(run, status, act)
  act(keys.index('*:' .. status))
  act(keys.index(run.agent .. ':' .. status))
end

local function adder(run)
  local score = tonumber(run.order) + (run.asks and NEEDS_PERSON or 0)
  return function(index) index:add(run.id, score) end
end

local function remover(run)
  return function(index) index:remove(run.id) end
end

function indexes.leave_status(run)
  each(run, run.status, remover(run))
  if runs.has_ended(run) then
    if not run.root then keys.ended():remove(run.id) end
  elseif run.root then
    keys.live(run.root):remove(run.id)
  end
end

function indexes.enter_status(run, ended_at)
  each(run, run.status, adder(run))
  if runs.has_ended(run) then
    if run.copy then
      keys.recorded():add(run.id, clock.now)
    elseif not run.root then
      keys.ended():add(run.id, ended_at or clock.now)
    end
  elseif run.root then
    keys.live(run.root):add(run.id, 0)
  end
end

function indexes.rank(run)
  each(run, '*', adder(run))
  for _, tag in ipairs(run.tags or {}) do adder(run)(keys.index(tag)) end
end

function indexes.enter(run, ended_at)
  keys.ids():add(run.id, 0)
  indexes.rank(run)
  indexes.enter_status(run, ended_at)
end

function indexes.leave(run)
  keys.ids():remove(run.id)
  if run.recorded then keys.recorded():remove(run.id) end
  each(run, '*', remover(run))
  for _, tag in ipairs(run.tags or {}) do keys.index(tag):remove(run.id) end
  indexes.leave_status(run)
end
