-- A round is a chord: members, and a body that goes out once the round is sealed and every
-- member has its outcome. Members reach each queue through a window, so that a huge round
-- cannot bury a small one. The window doubles whenever workers empty it.

local FIRST_WINDOW, LARGEST_WINDOW = 32, 2048
local stirred = {}  -- rounds whose windows may have room

rounds.get = remembered(function(id)
  return read('round:' .. id, 'round', {id = id})
end)

function rounds.open(id, scope)
  local doc = {scope = scope, size = 0, open = 0, resting = 0, asking = 0, bytes = 0, windows = {}}
  return rounds.get(id) or save(adopt('round:' .. id, 'round', doc, {id = id}))
end

-- `inputs` holds one blob per member, after `skip` others.
-- A member with an `error` ends at once, with that text.
function rounds.add(round, members, inputs, skip)
  for i, member in ipairs(members) do
    local slot, input, problem = tostring(member.index), inputs[i + (skip or 0)], member.error
    if not jobs.get(round.id .. '-' .. slot) then
      save(round).size, round.open = math.max(round.size, member.index + 1), round.open + 1
      member.index, member.error = nil, nil
      local job = jobs.create(round, slot, member)
      jobs.put(job, 'in', input)
      if problem then
        jobs.finish(job, 'invalid', problem)
      else
        if job.key then limits.join_line(job) end
        jobs.release(job)
      end
    end
  end
end

function rounds.body(round)
  return jobs.get(round.id .. '-body')
end

function rounds.members(round)
  local slot = -1
  return function()
    while slot + 1 < round.size do
      slot = slot + 1
      local job = jobs.get(round.id .. '-' .. slot)
      if job then return job end
    end
  end
end

-- An armed round sends its body as soon as no member is open.
function rounds.arm(round)
  save(round).armed = round.open > 0 or nil
  local body = rounds.body(round)
  if round.open == 0 and body.state == 'idle' then jobs.release(body) end
end

function rounds.count_down(job)
  local round = save(rounds.get(job.round))
  round.open, round.bytes = round.open - 1, round.bytes + job.size + (job.media or 0)
  if round.armed then rounds.arm(round) end
  if round.disposable and round.open == 0 then rounds.delete(round) end
end

function rounds.cancel(round, cause)
  save(round).armed = nil
  if round.open == 0 then return end
  for job in rounds.members(round) do jobs.cancel(job, cause) end
end

-- Only for a round with no open member.
function rounds.delete(round)
  local key = prefix .. 'round:' .. round.id
  for doc in pairs(unsaved) do
    if doc._key == key then forget(doc) end
  end
  forget(round)
  stirred[round] = nil
  call('UNLINK', key, prefix .. 'data:' .. round.id)
end

function rounds.backlog(id, queue)
  return prefix .. 'backlog:' .. id .. ':' .. queue
end

function rounds.enter_window(job)
  local round = save(rounds.get(job.round))
  local window = round.windows[job.queue] or {size = FIRST_WINDOW, out = 0}
  round.windows[job.queue] = window
  if window.out < window.size and not window.backlog then
    window.out = window.out + 1
    return jobs.nudge(job)
  end
  jobs.move(job, 'held', 'window')
  call('ZADD', rounds.backlog(round.id, job.queue), job.slot, job.id)
  jobs.count_backlog(job, 1)
  window.backlog, stirred[round] = true, true
end

function rounds.leave_window(job, claimed)
  if job.slot == 'body' then return end
  local round = save(rounds.get(job.round))
  local window = round.windows[job.queue]
  window.out = window.out - 1
  if not window.backlog then return end
  if claimed and window.out == 0 then window.size = math.min(window.size * 2, LARGEST_WINDOW) end
  stirred[round] = true
end

function rounds.flush()
  for round in pairs(stirred) do
    for queue, window in pairs(round.windows) do
      local room = window.size - window.out
      if window.backlog and room > 0 then
        local popped = call('ZPOPMIN', rounds.backlog(round.id, queue), room)
        for i = 1, #popped, 2 do jobs.nudge(jobs.get(popped[i])) end
        window.out, window.backlog = window.out + #popped / 2, #popped / 2 == room or nil
      end
    end
  end
end
