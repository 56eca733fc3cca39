-- New rounds.

local claims = require('claims')
local hooks = require('hooks')
local jobs = require('jobs')
local rounds = require('rounds')

local open = ...

-- A running job applies a chord: open the round as its draft, or add to it.
function open.round(args)
  local job = claims.job(args.claim)
  if not job then return end
  if job.draft and job.draft ~= args.round then rounds.discard(job) end
  local round = job.draft and rounds.get(job.draft) or rounds.create_after(job, args.round, args.body)
  job.draft = round.id
  for i, member in ipairs(args.members) do
    if member.limits then hooks.adapt_limits(job, member.limits) end
    local added = rounds.add(round, member, args.inputs[i])
    if added and args.early then jobs.release(added) end
  end
end

function open.alone(args)
  if rounds.get(args.round) then return end
  local job = rounds.add(rounds.create(args.round, {scope = args.scope, root = args.scope}), args.member, args.input)
  if args.delay > 0 then jobs.postpone(job, args.delay * 1000) else jobs.release(job) end
end
