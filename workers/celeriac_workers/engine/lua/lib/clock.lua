-- The time, in milliseconds: Redis's own, but never going back. After a step back it runs ahead of
-- Redis's clock by `lead`, which the rescuer wears down.

local keys = require('keys')

local time = redis.call('TIME')
local clock = ...
clock.now = time[1] * 1000 + math.floor(time[2] / 1000)

local kept = keys.meta():doc('clock')
if kept then
  kept.lead = math.max(kept.lead, kept.seen - clock.now)
  clock.now = clock.now + kept.lead
end

-- As text, since cjson keeps only 14 digits.
clock.microseconds = string.format('%.0f%03d', clock.now, time[2] % 1000)

-- Note the time. Returns how long ago that was last done.
function clock.tick()
  kept = kept or keys.meta():put('clock', {seen = 0, lead = 0})
  local gap = clock.now - kept.seen
  kept.seen, kept.lead = clock.now, math.max(kept.lead - math.floor(gap / 20), 0)
  return gap
end

function clock.since_tick()
  return clock.now - (kept and kept.seen or 0)
end
