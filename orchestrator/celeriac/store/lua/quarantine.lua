-- After Redis has lost writes, calls that it has forgotten may have run. So a run that could repeat
-- one starts nothing until a person resumes it. Rollbacks are numbered, and a run knows the last
-- that it has been through.

local chores = require('chores')
local db = require('db')
local keys = require('keys')
local runs = require('runs')
local status = require('status')

local quarantine = ...
quarantine.stage = 1

local REASON = 'Redis restarted and may have lost writes, so this run could repeat a side effect. ' ..
  'Check what its tools have done, then resume it.'
local PAGE = 200

local function rollbacks()
  return keys.meta():doc('server').rollbacks
end

function quarantine.vouch(run)
  run.rollbacks = rollbacks()
end

function quarantine.check(run)
  if run.config.unsafe and run.rollbacks ~= rollbacks() and not runs.has_ended(run) then
    run.quarantined, run.rollbacks = true, rollbacks()
    status.pause(run, REASON)
  end
end

function quarantine.begin()
  keys.meta():doc('server').rollbacks = (rollbacks() or 0) + 1
  chores.add('quarantine', '')
end

-- Goes through the runs whose ids come after this one, so that waiting runs say so too.
function quarantine.attend(after)
  local ids = redis.call('ZRANGE', keys.ids().name, '(' .. after, '+', 'BYLEX', 'LIMIT', 0, PAGE)
  for _, id in ipairs(ids) do
    local run = runs.visible(id)
    if run then quarantine.check(run) end
  end
  db.spend(#ids * 2)
  if #ids == PAGE then chores.add('quarantine', ids[PAGE]) end
end
