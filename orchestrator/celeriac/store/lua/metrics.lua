-- Counters for /metrics, named METRIC|PART|LABEL.

local db = require('db')

local metrics, commands = {}, {}

function metrics.count(name, amount)
  local command = commands[name]
  if command then
    command[4] = command[4] + amount
  else
    commands[name] = db.afterwards('HINCRBYFLOAT', db.prefix .. 'metrics', name, amount)
  end
end

function metrics.observe(name, label, ms)
  local bucket = ms <= 10 and '0.01' or ms <= 100 and '0.1' or ms <= 1000 and '1' or ms <= 10000 and '10'
    or ms <= 60000 and '60' or ms <= 600000 and '600' or '+Inf'
  metrics.count(name .. '|' .. bucket .. '|' .. label, 1)
  if ms > 0 then metrics.count(name .. '|sum|' .. label, ms / 1000) end
end

return metrics
