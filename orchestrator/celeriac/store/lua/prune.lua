-- Removing ended runs. A family goes out of sight in one step, and its keys follow in slices.

local cancel = require('cancel')
local chores = require('chores')
local clock = require('clock')
local db = require('db')
local history = require('history')
local indexes = require('indexes')
local keys = require('keys')
local rounds = require('rounds')
local runs = require('runs')

local prune = ...
prune.stage = 1
local BATCH = 100

-- Remove what a list names, from its head, while this step has room. True once it is empty.
local function drain(list, remove)
  while list:length() > 0 do
    for _, id in ipairs(list:range(0, 50)) do
      if db.is_overfull() or not remove(id) then return false end
      list:drop(1)
    end
  end
  return true
end

local function remove_round(id)
  rounds.delete(id)
  return true
end

function prune.leave_spec(run)
  local spec = run.config.spec
  keys.spec_users(spec):remove(run.id)
  if keys.spec_users(spec):count() == 0 then
    keys.specs():remove(spec)
    keys.warming():remove(spec)
    chores.clear('warming', spec)
  end
end

local function remove_run(id)
  local run = runs.get(id)
  if not (drain(keys.children(id), remove_run) and drain(keys.rounds(id), remove_round)) then return false end
  if run then
    indexes.leave(run)
    prune.leave_spec(run)
  end
  for _, name in ipairs({'run', 'log', 'inbox', 'events'}) do keys[name](id):delete() end
  for _, name in ipairs(run and run.items and {'prompts', 'open_items', 'failed_items'} or {}) do
    keys[name](id):delete()
  end
  return true
end

function prune.remove(root)
  root.removed, root.importer = true, nil
  indexes.leave(root)
  chores.add('prune', root.id)
end

function prune.is_over(run)
  return runs.has_ended(run) and keys.live(run.id):count() == 0
end

-- True if the run could go.
local function take(run, status)
  if not prune.is_over(run) or (status or run.status) ~= run.status then return false end
  if run.recorded then history.forget(run.id) end
  prune.remove(run)
  return true
end

-- Stop the family, and remove it once it has stopped.
function prune.delete(args)
  local run = runs.get(args.id)
  if run and run.parent then return db.refuse('sub_agent', run.root) end
  if args.in_history or history.is_on() then history.forget(args.id) end
  if not run or run.removed then return {seen = 0} end
  run.deleting, run.config.notify = true, nil
  chores.add('prune', run.id)
  return {seen = 1}
end

local function stop_family(root)
  cancel.run(root, 'It was deleted.')
  -- A sub-agent that has been sent a message can be live below a run that has ended.
  for _, id in ipairs(runs.has_ended(root) and keys.live(root.id):first(BATCH) or {}) do
    if runs.get(id) then cancel.run(runs.get(id), 'It was deleted.') else keys.live(root.id):remove(id) end
  end
  chores.add_at(clock.now + 100, 'prune', root.id)
end

-- Also the timer of an import, which has been abandoned if it fires.
function prune.attend(id)
  local root = runs.get(id)
  if root and root.importer then
    if root.import_lapses > clock.now then return chores.add_at(root.import_lapses, 'prune', id) end
    root.removed, root.importer = true, nil
  end
  if root and root.deleting and not root.removed then
    if not prune.is_over(root) then return stop_family(root) end
    chores.clear('prune', id)
    prune.remove(root)
  end
  if root and root.removed and not remove_run(id) then chores.add('prune', id) end
end

-- One batch of the top-level runs that ended `args.age` seconds ago or more, past the first
-- `args.skip`. A run goes with its sub-agents, and only if none of them is live.
function prune.batch(args)
  local ended = keys.ended()
  local ids = redis.call('ZRANGE', ended.name, 0, clock.now - args.age * 1000, 'BYSCORE', 'LIMIT', args.skip, BATCH)
  local pruned, kept = 0, 0
  for _, id in ipairs(ids) do
    local run = runs.visible(id)
    if not run then
      ended:remove(id)
    elseif take(run, args.status) then
      pruned = pruned + 1
    else
      kept = kept + 1
    end
  end
  return {seen = #ids, pruned = pruned, kept = kept}
end

-- As `batch`, among these runs.
function prune.among(args)
  local pruned = 0
  for _, id in ipairs(args.ids) do
    local run, ended = runs.visible(id), keys.ended():score(id)
    local is_old = run and ended and ended <= clock.now - args.age * 1000
    if is_old and take(run, args.status) then pruned = pruned + 1 end
  end
  return {seen = #args.ids, pruned = pruned}
end

-- For `retention=`. True if it deleted any.
function prune.expired(age)
  local kept = keys.meta():doc('retention') or {skip = 0}
  local batch = prune.batch({age = age, skip = kept.skip})
  local skip = batch.seen > 0 and kept.skip + batch.kept or 0
  if skip ~= kept.skip then keys.meta():put('retention', {skip = skip}) end
  return batch.seen > batch.kept
end
