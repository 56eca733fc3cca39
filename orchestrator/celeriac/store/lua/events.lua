-- A run's events. Their types are in events.py.

local clock = require('clock')
local db = require('db')
local keys = require('keys')

local events, announced = {}, {}

function events.emit(run, event)
  event.at = clock.now
  keys.events(run.id):push(cjson.encode(event))
  if not announced[run] then db.publish('events:' .. run.id, '') end
  announced[run] = true
end

return events
