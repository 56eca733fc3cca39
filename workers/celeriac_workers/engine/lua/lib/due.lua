-- The jobs whose messages the caller must publish.

local jobs = require('jobs')

local due = ...
local list, listed = {}, {}

function due.add(job)
  if not listed[job] then list[#list + 1], listed[job] = job, true end
end

-- Those that are still queued.
function due.jobs()
  local queued = {}
  for _, job in ipairs(list) do
    if job.state == 'queued' then queued[#queued + 1] = job end
  end
  return queued
end

-- By round. The shape is `Due` in schema.py.
function due.describe(some)
  local entries, by_round = {}, {}
  for _, job in ipairs(some) do
    local round = jobs.round(job)
    local entry = by_round[round]
    if not entry then
      local body = jobs.at(round, 'body') or {}
      entry = {round.id, round.scope, round.root, body.name or '', body.queue or '', {}}
      by_round[round], entries[#entries + 1] = entry, entry
    end
    table.insert(entry[6], {
      job.kind or 'call', job.index or -1, jobs.task_number(job), job.queue, job.name,
      job.parent or round.parent or '', job.summary or '', job.timeout, job.soft_timeout,
    })
  end
  return entries
end
