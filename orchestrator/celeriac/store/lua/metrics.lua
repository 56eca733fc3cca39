-- Counters named METRIC|PART|LABEL. They are kept by the hour, in a ring of a day. An hour that is
-- overwritten is first added to `metrics`, so the totals are that and the ring together.

local clock = require('clock')
local db = require('db')

local metrics = ...
local commands = {}

local hour = math.floor(clock.now / 3600000)
local key = db.prefix .. 'hour:' .. hour % 24
if tonumber(redis.call('HGET', key, 'hour')) ~= hour then
  local old = redis.call('HGETALL', key)
  for i = 1, #old, 2 do
    if old[i] ~= 'hour' then db.afterwards('HINCRBYFLOAT', db.prefix .. 'metrics', old[i], old[i + 1]) end
  end
  db.afterwards('DEL', key)
  db.afterwards('HSET', key, 'hour', hour)
end

-- Each METRIC|PART|LABEL is written once a step, however often it is counted.
function metrics.count(name, part, label, amount)
  local by_part = commands[label] and commands[label][name]
  if not by_part then
    by_part, commands[label] = {}, commands[label] or {}
    commands[label][name] = by_part
  end
  local command = by_part[part]
  if command then
    command[4] = command[4] + amount
  else
    by_part[part] = db.afterwards('HINCRBYFLOAT', key, name .. '|' .. part .. '|' .. label, amount)
  end
end

function metrics.observe(name, label, ms)
  local bucket = ms <= 10 and '0.01' or ms <= 100 and '0.1' or ms <= 1000 and '1' or ms <= 10000 and '10'
    or ms <= 60000 and '60' or ms <= 600000 and '600' or '+Inf'
  metrics.count(name, bucket, label, 1)
  if ms > 0 then metrics.count(name, 'sum', label, ms / 1000) end
end
