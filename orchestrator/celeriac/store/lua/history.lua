-- Ended runs move to SQL, a family at a time. `history/` is the other half.
--
-- The mover takes families from `ended`, and marks each root's `copy` with its token. Any change clears
-- that. A copy that is committed and still marked becomes 'kept': the family passes to `recorded`, and
-- leaves Redis once nobody has read it for a while. What is deleted waits in `forgotten` until SQL knows.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local prune = require('prune')
local rounds = require('rounds')
local runs = require('runs')

local history = ...
history.stage = 1
local now = clock.now

local BATCH, NEVER = 100, 9e13
local LEASE = 3000  -- A reader has at least this long, less a second, before its run may go.
local LOOK_AGAIN = 10000

local function settings()
  return keys.meta():doc('history')
end

local function idle_time(after)
  return math.max(after * 1000, LEASE)
end

function history.is_on()
  return settings() ~= nil
end

function history.changed(root)
  root.copy = nil
  keys.recorded():add(root.id, NEVER)
  if runs.has_ended(root) and not keys.ended():score(root.id) then keys.ended():add(root.id, root.updated) end
end

function history.touch(root)
  if now - (keys.recorded():score(root.id) or 0) > 1000 then keys.recorded():add(root.id, now) end
end

function history.forget(id)
  keys.forgotten():add(id, now)
end

function history.take(args)
  local found = redis.call('ZRANGE', keys.ended().name, args.skip, args.skip + BATCH - 1, 'WITHSCORES')
  local taken, passed = {}, 0
  for i = 1, #found, 2 do
    local root = runs.visible(found[i])
    local is_large = root and keys.children(root.id):length() > BATCH
    if is_large and taken[1] then break end
    if root and prune.is_over(root) and not (root.deleting or keys.forgotten():score(root.id)) then
      root.copy, root.recorded = args.token, true
      keys.recorded():add(root.id, NEVER)
      taken[#taken + 1] = {root.id, tonumber(found[i + 1])}
      if is_large then break end
    else
      passed = passed + 1
    end
  end
  return {now = now, taken = db.listed(taken), passed = passed}
end

function history.confirm(args)
  for _, id in ipairs(args.ids) do
    local root = runs.visible(id)
    if root and root.copy == args.token then
      root.copy = 'kept'
      keys.recorded():add(id, math.max(keys.ended():score(id) or now, now - idle_time(args.after) + LEASE))
      keys.ended():remove(id)
    end
  end
end

-- The mover has done what it can. `left` families could not be copied.
function history.rest(args)
  local state = settings()
  if not state then return end
  state.left, state.look_at = args.left, now + LOOK_AGAIN
  if args.retain_in then state.retain_at = now + args.retain_in * 1000 end
end

-- These roots are in SQL, and are to be pruned. One that has changed since is for Redis to judge.
function history.prune(args)
  local pruned = 0
  for _, id in ipairs(args.ids) do
    local root = runs.get(id)
    local stays = root and not root.removed and (root.copy ~= 'kept' or root.importer)
    if not (stays or keys.forgotten():score(id)) then
      if root and not root.removed then prune.remove(root) end
      history.forget(id)
      pruned = pruned + 1
    end
  end
  return {seen = #args.ids, pruned = pruned}
end

-- SQL knows of all that was deleted until `args.at`.
function history.forgot(args)
  for _, id in ipairs(args.ids) do
    if (keys.forgotten():score(id) or NEVER) <= args.at then keys.forgotten():remove(id) end
  end
end

local function may_be_billed(root)
  for batch in pairs(root.dropped_from or {}) do
    if rounds.get(batch) then return true end
  end
end

-- Let idle families go. With history turned off, they are Redis's alone again.
function history.attend()
  local state = settings()
  while state do
    if db.is_overfull() then return chores.add('history', '') end
    local ids = keys.recorded():first(20, state.idle and now - state.idle or NEVER - 1)
    if not ids[1] then break end
    for _, id in ipairs(ids) do
      local root = runs.visible(id)
      keys.recorded():remove(id)
      if root and not (root.copy == 'kept' and state.idle) then
        history.changed(root)
      elseif root and may_be_billed(root) then
        keys.recorded():add(id, now)
      elseif root then
        prune.remove(root)
      end
    end
  end
  if state and not state.idle then keys.meta():remove('history') end
end

-- True if it found work.
function history.sweep(upkeep)
  local state = settings() or keys.meta():put('history', {left = 0, look_at = 0})
  state.idle = upkeep.history and idle_time(upkeep.history.after)
  chores.add('history', '')
  if not upkeep.history or (state.round and rounds.get(state.round)) then return end
  local waiting = keys.ended():count()
  local is_due = (waiting > 0 and (waiting ~= state.left or now >= state.look_at)) or keys.forgotten():count() > 0
  local retains = upkeep.retention and now >= (state.retain_at or 0)
  if not (is_due or retains) then return end
  state.round = 'history' .. now
  local round = rounds.create(state.round, {scope = 'history', root = state.round .. '-0'})
  jobs.release(rounds.add(round, upkeep.history.member, retains and 'retain' or ''))
  return true
end
