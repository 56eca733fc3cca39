-- A round is a chord: members, and a body that goes out once the round is armed and every member
-- has its outcome. It begins as the draft of the job that opens it, and goes if that job's claim
-- ends before `seal`.

local chores = require('chores')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local values = require('values')

local rounds = ...
rounds.stage = 1

function rounds.get(id)
  local round = keys.round(id):doc('round')
  if round then round.id = id end
  return round
end

-- `round` brings `scope`, `root` and `parent`. One with no body goes once its members have ended.
function rounds.create(id, round, body)
  round.id, round.size, round.open, round.bytes, round.windows = id, 0, 0, 0, {}
  round.disposable = not body or nil
  keys.round(id):put('round', round)
  if body then jobs.create(round, body) end
  return round
end

-- A round that `job` opens: it has the job's scope, and continues its lineage.
function rounds.create_after(job, id, body)
  local before = jobs.round(job)
  local round = {scope = before.scope, root = before.root, priority = before.priority, share = before.share}
  round.parent = job.task
  return rounds.create(id, round, body)
end

function rounds.body(round)
  return jobs.at(round, 'body')
end

-- Returns the new job, or nothing if the round has that member already.
function rounds.add(round, member, input)
  if member.index < round.size and jobs.at(round, member.index) then return end
  round.size, round.open = math.max(round.size, member.index + 1), round.open + 1
  local job = jobs.create(round, member)
  values.set(job, 'in', input)
  if job.after then jobs.at(round, job.after).before = job.index end
  return job
end

-- Visit the members from index `round[cursor]` on, while this step has room. True once all are seen.
function rounds.walk(round, cursor, visit)
  while round[cursor] and round[cursor] < round.size do
    if db.is_overfull() then return false end
    local job = jobs.at(round, round[cursor])
    round[cursor] = round[cursor] + 1
    if job then visit(job) end
  end
  round[cursor] = nil
  return true
end

-- The draft is there to stay, and its members go out.
function rounds.seal(job)
  local round = rounds.get(job.draft)
  job.draft, round.walked = nil, 0
  chores.add('rounds', round.id)
  return round
end

function rounds.arm(round)
  round.armed = round.open > 0 or nil
  local body = rounds.body(round)
  if round.open == 0 and body and body.state == 'idle' then jobs.release(body) end
end

function rounds.cancel(round, cause)
  round.armed = nil
  if round.open > 0 then round.cancelled, round.walked = cause, 0 end
  chores.add('rounds', round.id)
end

function rounds.discard(job)
  local draft = rounds.get(job.draft)
  job.draft = nil
  if draft then
    draft.disposable = true
    rounds.cancel(draft, 'The reply was discarded.')
  end
end

-- Members that share a key form a chain. Close the gap that this one leaves.
local function leave_chain(round, job)
  local earlier, later = job.after and jobs.at(round, job.after), job.before and jobs.at(round, job.before)
  if earlier then earlier.before = job.before end
  if later then later.after = job.after end
  job.after, job.before = nil, nil
  -- In a cancelled round the walk comes to it, and a long chain must not unwind here.
  if later and later.why == 'order' and not later.after and not round.cancelled then jobs.release(later) end
end

function rounds.count_down(job)
  local round = jobs.round(job)
  round.open, round.bytes = round.open - 1, round.bytes + job.size + (job.media or 0)
  if job.after or job.before then leave_chain(round, job) end
  if round.open > 0 then return end
  round.cancelled, round.walked = nil, nil
  if round.disposable then return chores.add('rounds', round.id) end
  local body = rounds.body(round)
  if body then body.parent = job.task end
  if round.armed then rounds.arm(round) end
end

function rounds.delete(id)
  keys.round(id):delete()
  keys.data(id):delete()
end

function rounds.attend(id)
  local round = rounds.get(id)
  if not round then return end
  local walked = rounds.walk(round, 'walked', function(job)
    if round.cancelled then jobs.cancel(job, round.cancelled) elseif job.state == 'idle' then jobs.release(job) end
  end)
  if not walked then return chores.add('rounds', id) end
  if round.disposable and round.open == 0 then rounds.delete(id) end
end
