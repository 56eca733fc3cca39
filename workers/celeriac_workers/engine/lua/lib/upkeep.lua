-- Which process does the rescuer's work, and when it looks next. In a quiet fleet that is seldom, so
-- whatever needs it sooner says so here.

local clock = require('clock')
local db = require('db')
local keys = require('keys')

local upkeep = ...
upkeep.BUSY_PACE = 400
upkeep.QUIET_PACE = 1500

function upkeep.state()
  return keys.meta():doc('upkeep') or keys.meta():put('upkeep', {next_look = 0})
end

local state = upkeep.state()

local function call(time)
  state.next_look = math.min(time, state.next_look)
  db.publish('upkeep', math.max(time - clock.now, 0))
end

function upkeep.look_by(time)
  if time < state.next_look then call(time) end
end

-- There is work that a worker could be lost with.
function upkeep.stir()
  if not state.quiet then return end
  state.quiet = nil
  call(clock.now + upkeep.BUSY_PACE)
end
