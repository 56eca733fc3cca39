-- A sub-agent's call holds its key and its limits while the sub-agent works, and that one's own calls
-- may need them too.

local jobs = require('jobs')
local keys = require('keys')
local runs = require('runs')
local subagents = require('subagents')

local nesting = ...
nesting.stage = 3

local MOST_LOOKED_AT = 200

-- The calls that wait for this run, nearest first.
local function callers(run)
  local found = {}
  for above in runs.upwards(run) do found[#found + 1] = subagents.caller(above) end
  return found
end

function nesting.limits_above(run)
  local names = {}
  for _, caller in ipairs(callers(run)) do
    for _, limit in ipairs(caller.admitted and caller.limits or {}) do names[#names + 1] = limit.name end
  end
  return names
end

-- Below a call that holds a key, calls with that key take turns among themselves.
function nesting.share_key(run, key)
  for _, caller in ipairs(callers(run)) do
    local held = caller.limits and caller.limits[1].name
    if held and (held == key.name or held:sub(1, #key.name + 1) == key.name .. '/') then
      key.name = key.name .. '/' .. caller.id
      return
    end
  end
end

local function is_held_only_by(name, stuck)
  local limit, holders = keys.limits():doc(name), keys.taken(name):first(MOST_LOOKED_AT)
  for _, holder in ipairs(holders) do
    if not stuck[holder] then return false end
  end
  return limit and limit.concurrency and #holders >= limit.concurrency
end

-- A call has begun to wait at a limit. If all who hold that are waiting for this very call, through
-- any chain of others, it could never start.
function nesting.attend(id)
  local job = jobs.get(id)
  local wanted = job and job.line and job.line:match('^limit:(.*)')
  local first = wanted and keys.taken(wanted):first(1)[1]
  if not first or first:find(':') then return end  -- Code that runs will end.
  local stuck, waiting, closed = {}, {job}, {}
  for _, waiter in ipairs(waiting) do
    for _, caller in ipairs(callers(runs.of(waiter))) do
      stuck[caller.id] = true
      for _, limit in ipairs(caller.limits or {}) do
        if not closed[limit.name] and is_held_only_by(limit.name, stuck) then
          closed[limit.name] = true
          for _, other in ipairs(jobs.first_in('limit:' .. limit.name, MOST_LOOKED_AT - #waiting)) do
            waiting[#waiting + 1] = other
          end
        end
      end
    end
    if closed[wanted] then
      return jobs.finish(job, 'error', 'This call did not run. Its key or limit is held by a sub-agent that is ' ..
        'itself waiting for this run, so neither could ever go on. Finish without it.')
    end
    if #waiting >= MOST_LOOKED_AT then return end
  end
end
