-- The jobs whose messages the caller must publish, by round. The shape is `Due` in schema.py.

local jobs = require('jobs')

local due, by_round, list = {}, {}, {}

function due.add(job)
  local round = jobs.round(job)
  local entry = by_round[round]
  if not entry then
    local body = jobs.at(round, 'body') or {}
    entry = {round.id, round.scope, round.root, body.name or '', body.queue or '', {}}
    by_round[round], list[#list + 1] = entry, entry
  end
  table.insert(entry[6], {
    job.kind or 'call', job.index or -1, job.sends, job.queue, job.name, job.parent or round.parent or '',
    job.summary or '', job.timeout, job.soft_timeout,
  })
end

function due.list()
  return list
end

return due
