-- A running job applies a chord: open the round as its draft, or add to it.

local claims = require('claims')
local jobs = require('jobs')
local rounds = require('rounds')

local open = ...

function open.round(args)
  local job = claims.job(args.claim)
  if not job then return end
  if job.draft and job.draft ~= args.round then rounds.discard(job) end
  local round = job.draft and rounds.get(job.draft) or rounds.create_after(job, args.round, args.body)
  job.draft = round.id
  for i, member in ipairs(args.members) do
    local added = rounds.add(round, member, args.inputs[i])
    if added and args.early then jobs.release(added) end
  end
end
