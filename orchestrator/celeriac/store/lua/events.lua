-- A run's events. Their types are in events.py.

local clock = require('clock')
local db = require('db')
local keys = require('keys')

local events = ...
local announced = {}

local function push(run, encoded)
  keys.events(run.id):push(encoded)
  if not announced[run] then db.publish('events:' .. run.id, '') end
  announced[run] = true
end

function events.emit(run, event)
  event.at = clock.now
  push(run, cjson.encode(event))
end

-- One that is JSON already, but for its time.
function events.emit_encoded(run, encoded)
  push(run, encoded:sub(1, -2) .. ',"at":' .. cjson.encode(clock.now) .. '}')
end

local json_of = setmetatable({}, {__index = function(known, value)
  known[value] = cjson.encode(value)
  return known[value]
end})

-- With up to two more of the job's fields. A wide round has thousands of these, whose parts repeat.
function events.emit_call(run, kind, job, first, second)
  local more = first and ',"' .. first .. '":' .. json_of[job[first]] or ''
  if second then more = more .. ',"' .. second .. '":' .. json_of[job[second]] end
  push(run, '{"type":"' .. kind .. '","call_id":"' .. job.id .. '","name":' .. json_of[job.name] .. more
    .. ',"at":' .. json_of[clock.now] .. '}')
end
