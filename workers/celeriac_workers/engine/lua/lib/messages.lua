-- Celery's queues, where our Redis is the broker too. A job's message may be lost, since the job is
-- sent again. Any other that a process takes is kept here under a claim, until its task is done.

local chores = require('chores')
local claims = require('claims')
local clock = require('clock')
local db = require('db')
local keys = require('keys')
local upkeep = require('upkeep')

local messages = ...

local QUICK_RETURNS = 2
local FIRST_DELAY, LONGEST_DELAY = 10000, 3600000

local Queue = {read = true}
Queue.__index = Queue

-- kombu pushes on the left and pops on the right.
function messages.open(name)
  return db.track(setmetatable({name = name, taken = 0}, Queue))
end

function Queue:take(count)
  local found, oldest_first = redis.call('LRANGE', self.name, -self.taken - count, -self.taken - 1), {}
  for i = #found, 1, -1 do
    oldest_first[#oldest_first + 1] = found[i]
    db.spend(0.2, #found[i])
  end
  self.taken = self.taken + #found
  return oldest_first
end

function Queue:list_writes(writes)
  if self.taken > 0 then writes[#writes + 1] = {'LTRIM', self.name, {0, -self.taken - 1}} end
end

function messages.put_back(queue, message)
  db.afterwards('RPUSH', queue, message)
end

-- A process that waits for a message has Redis move it into a list of its own, `CLAIMANT:QUEUE`.
function messages.take_landed(name)
  local landing = keys.landing(name)
  local landed = landing:range(0)
  landing:drop(#landed)
  return landed
end

function messages.keep(token, queue, message)
  keys.kept(token):set('queue', queue)
  keys.kept(token):set('message', message)
  claims.hold(token, '-')
  upkeep.stir()
end

function messages.forget(token)
  keys.kept(token):delete()
end

-- Its process is gone. A task that has gone down with several may be what kills them, so it comes
-- back later each time.
function messages.lose(token)
  local kept = keys.kept(token)
  local message = kept:get('message')
  if not (message and kept:get('started')) then return messages.attend(token) end
  local before, rest = message:match('^{"losses":(%d+),(.*)')
  local losses = (before or 0) + 1
  kept:set('message', '{"losses":' .. losses .. ',' .. (rest or message:sub(2)))
  if losses <= QUICK_RETURNS then return messages.attend(token) end
  chores.add_at(clock.now + math.min(FIRST_DELAY * 4 ^ (losses - QUICK_RETURNS - 1), LONGEST_DELAY), 'messages', token)
end

function messages.attend(token)
  local kept = keys.kept(token)
  if kept:get('message') then messages.put_back(kept:get('queue'), kept:get('message')) end
  kept:delete()
end

-- A frozen process may still be waiting for a message after it is given up, so its list is watched for longer.
function messages.sweep_landings()
  local names, times = keys.landings():first(1000)
  for _, name in ipairs(names) do
    local claimant, queue = name:match('^(%w+):(.*)$')
    if not keys.claimants():doc(claimant) then
      for _, message in ipairs(messages.take_landed(name)) do messages.put_back(queue, message) end
      if clock.now - times[name] > 120000 then keys.landings():remove(name) end
    end
  end
end
