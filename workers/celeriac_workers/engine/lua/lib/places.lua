-- Where a job goes in a line: behind all of higher priority, and then so that tenants take turns.
--
-- Each flow counts its places from the head of the line, and not from its tail, so a new flow passes the
-- thousands that another has waiting. A tenant has a flow for the first calls of its rounds and a few for
-- later ones, so its small rounds pass its large ones too.

local jobs = require('jobs')
local keys = require('keys')

local places = ...
local BAND = 1e12  -- places per priority
local heads = {}

function places.priority(job)
  return jobs.round(job).priority or 0
end

-- The place of the first job of this priority.
function places.head(line, priority)
  local name, band = line .. '|' .. priority, -priority * BAND
  if not heads[name] then
    local lowest, highest = string.format('%.0f', band - BAND / 2), string.format('%.0f', band + BAND / 2)
    local found = redis.call('ZRANGE', keys.line(line).name, lowest, highest, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
    heads[name] = tonumber(found[2]) or band
  end
  return heads[name]
end

function places.next(line, job)
  local priority, index = places.priority(job), job.index or 0
  local stretch = index < 32 and 0 or index < 256 and 1 or index < 2048 and 2 or 3
  local flow = priority .. '|' .. (jobs.round(job).share or '') .. '|' .. stretch
  local last = keys.flows(line):get(flow)
  keys.flows(line):set(flow, job.id)
  return (last and keys.line(line):score(last) or places.head(line, priority)) + 1
end

-- Its keeper calls this when a line is empty.
function places.forget(line)
  if redis.call('EXISTS', keys.flows(line).name) == 1 or next(keys.flows(line).changes) then
    keys.flows(line):delete()
  end
end
