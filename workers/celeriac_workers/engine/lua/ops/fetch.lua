-- Our pool takes messages for its free slots, and claims their jobs in the same step.
--
-- It rides at the end of the process's other ops. If those have made a few jobs due and no message
-- is ahead of them, they are claimed here, which saves their trip through the queue.

local chores = require('chores')
local claim = require('claim')
local claims = require('claims')
local clock = require('clock')
local db = require('db')
local due = require('due')
local jobs = require('jobs')
local keys = require('keys')
local messages = require('messages')

local fetch = ...

-- How messages.py begins a job's message.
local JOB_MESSAGE = '^{"headers":{"id":"(([%w-]+)[%d.]*)","task":"celeriac%.'

-- Tokens follow on from `args.serial`, so a step that is sent again can give the same answer.
local function new_answer(args)
  local answer = {taken = {}, more = {}}
  local blobs, serial = {}, args.serial

  function answer.next_token()
    return args.claimant .. ':' .. serial + 1
  end

  -- The shape is `Taking` in ops.py.
  function answer.add(queue, message, job)
    local entry = {queue, answer.next_token(), message ~= nil}
    blobs[#blobs + 1], serial = message, serial + 1
    if job then entry[4], entry[5] = claim.grant(job, blobs), not message and due.describe({job})[1] or nil end
    answer.taken[#answer.taken + 1] = entry
  end

  function answer.skip()
    serial = serial + 1
  end

  function answer.give()
    return {taken = db.listed(answer.taken), more = db.listed(answer.more)}, {blobs = blobs}
  end

  return answer
end

-- The list in which its message would wait.
local function list_of(args, job)
  return (job.kind == 'turn' and args.turn_prefix or args.call_prefix) .. job.queue
end

local function answer_again(args, answer)
  local held = claims.held(answer.next_token())
  if not held then return false end
  while held do
    local token = answer.next_token()
    local job, kept = claims.job({job = held:match('^%S+'), token = token}), keys.kept(token)
    if job or held == '-' then
      answer.add(job and list_of(args, job) or kept:get('queue'), kept:get('message'), job)
    else
      answer.skip()  -- It was cancelled meanwhile. The heartbeat hands its limits back.
    end
    held = claims.held(answer.next_token())
  end
  for _, slots in ipairs(args.slots) do
    for _, queue in ipairs(slots.queues) do answer.more[#answer.more + 1] = queue end
  end
  return true
end

local function serves(args, job)
  local served = not args.only_pop and keys.serves():get(args.claimant)
  return served and served:find(' ' .. (job.kind or 'call') .. ':' .. job.name .. ' ', 1, true)
end

local function try_claim(args, answer, job, task)
  claim.begin(job, {token = answer.next_token(), worker = args.worker, task = task})
  return job.state == 'running'
end

-- True if it takes a slot.
local function take_message(args, answer, queue, message)
  local task, id = message:match(JOB_MESSAGE)
  local job = id and jobs.get(id)
  if id and not (job and job.state == 'queued') then return false end
  if not (job and serves(args, job)) then
    messages.keep(answer.next_token(), queue, message)
    job = nil
  elseif not try_claim(args, answer, job, task) then
    return false
  end
  answer.add(queue, message, job)
  return true
end

-- Returns the room that is left, and whether the queue is empty.
local function take_from(args, answer, name, room)
  for _, message in ipairs(messages.take_landed(args.claimant .. ':' .. name)) do
    if room == 0 then
      messages.put_back(name, message)
    elseif take_message(args, answer, name, message) then
      room = room - 1
    end
  end
  local queue = messages.open(name)
  while room > 0 and not db.is_overfull() do
    local asked = math.min(room, 64)
    local found = queue:take(asked)
    for _, message in ipairs(found) do
      if take_message(args, answer, name, message) then room = room - 1 end
    end
    if #found < asked then return room, true end
  end
  return room, false
end

function fetch.take(args)
  local answer = new_answer(args)
  if answer_again(args, answer) then return answer.give() end
  claims.claimant(args.claimant)
  if args.serves then keys.serves():set(args.claimant, args.serves) end
  chores.run()
  local made_due = due.jobs()
  for _, slots in ipairs(args.slots) do
    local room = slots.room
    for _, name in ipairs(slots.queues) do
      local emptied
      if args.serves then keys.landings():add(args.claimant .. ':' .. name, clock.now) end
      room, emptied = take_from(args, answer, name, room)
      if not emptied then answer.more[#answer.more + 1] = name end
      for _, job in ipairs(emptied and #made_due <= args.keep and made_due or {}) do
        local task = jobs.task_number(job) == 1 and job.id or job.id .. '.' .. jobs.task_number(job)
        local fits = room > 0 and job.state == 'queued' and list_of(args, job) == name and serves(args, job)
        if fits and try_claim(args, answer, job, task) then
          answer.add(name, nil, job)
          room = room - 1
        end
      end
    end
  end
  return answer.give()
end

-- The task of a message that is no job has begun.
function fetch.started(args)
  if claims.held(args.token) == '-' then keys.kept(args.token):set('started', 1) end
end

-- It is done with or, with `put_back`, left to others.
function fetch.release(args)
  if claims.held(args.token) ~= '-' then return end
  claims.release(args.token)
  if args.put_back then messages.attend(args.token) else messages.forget(args.token) end
end
