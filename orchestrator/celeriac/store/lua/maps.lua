-- A map is a run with no turns of its own, whose children are its items. Prompts wait as bytes, and become
-- runs as others end. `run.items` holds its figures, and `run.feed` the rest.

local budget = require('budget')
local cancel = require('cancel')
local chores = require('chores')
local clock = require('clock')
local db = require('db')
local events = require('events')
local keys = require('keys')
local resume = require('resume')
local runs = require('runs')
local start = require('start')
local status = require('status')
local subagents = require('subagents')

local maps = ...
maps.stage = 2

local UNFINISHED = 'It waits for the rest of its items. If the program that gave them is gone, give them again ' ..
  'with the same id.'

local function count(run, label)
  return run.items.counts[label] or 0
end

local function under_way(run)
  return run.items.started - count(run, 'done') - count(run, 'failed')
end

-- One item goes first. Its reply fills the prompt cache, and shows the budget what a turn costs.
local function has_room(run)
  return not (run.paused or run.cancelling) and under_way(run) < (run.dearest and run.feed.concurrency or 1)
end

local function spent_measure(child)
  return (select(2, budget.fit(child.budget, child.usage)))
end

-- Enter an item into its map's figures.
function maps.enlist(run, child)
  local label = child.status == 'cancelled' and 'failed' or runs.has_ended(child) and child.status
    or subagents.label(child) or 'running'
  local open, failed = keys.open_items(run.id), keys.failed_items(run.id)
  if child.counted == 'failed' then failed:remove(child.id) end
  if label == 'failed' then failed:add(child.id, child.item) end
  if runs.has_ended(child) then open:remove(child.id) else open:add(child.id, child.item) end
  status.count(child, run.items, label)
end

local function start_item(run)
  local index, config = run.items.started, cjson.decode(cjson.encode(run.config))
  local id, prompts = run.round .. '-' .. index, keys.prompts(run.id)
  local preview, message = prompts:get(index .. ''):match('^([^\n]*)\n(.*)$')
  prompts:remove(index .. '')
  run.items.started, config.notify = index + 1, nil
  keys.children(run.id):push(id)
  local child = {
    agent = run.agent, prompt = preview, budget = cjson.decode(cjson.encode(run.feed.budget)), config = config,
    parent = run.id, root = run.id, depth = 1, item = index,
    tenant = run.tenant, labels = run.labels, tags = run.tags, trace_context = run.trace_context,
  }
  local first = {run = child, messages = {message}, round = redis.sha1hex(id):sub(1, 16)}
  maps.enlist(run, (start.create(id, first, {root = runs.round(run).root})))
end

-- Visit the items of a set from index `feed[cursor]` on, until `visit` says to stop.
local function walk(run, cursor, set, visit)
  local feed = run.feed
  while feed[cursor] do
    local found = redis.call('ZRANGE', set.name, feed[cursor], '+inf', 'BYSCORE', 'LIMIT', 0, 20, 'WITHSCORES')
    if not found[1] then feed[cursor] = nil end
    for i = 1, #found, 2 do
      if db.is_overfull() then return chores.add('maps', run.id) end
      local child = runs.get(found[i])
      if child and visit(child) == 'stop' then return end
      feed[cursor] = found[i + 1] + 1
    end
  end
end

function maps.attend(id)
  local run = runs.visible(id)
  if not run or runs.has_ended(run) then return end
  status.touch(run)
  walk(run, 'visited', keys.open_items(id), function(child)
    if run.cancelling then return cancel.run(child, 'Its map was cancelled.') end
    if not run.paused and (child.status == 'paused' or child.paused) then resume.run(child) end
  end)
  walk(run, 'retried', keys.failed_items(id), function(child)
    if not has_room(run) then return 'stop' end
    if not runs.has_ended(child) then return end
    for measure, more in pairs(spent_measure(child) and run.feed.budget or {}) do
      child.budget[measure] = math.min(child.budget[measure] + more, 1e18)
    end
    resume.run(child)
  end)
  while not run.feed.retried and run.items.started < run.items.total and has_room(run) do
    if db.is_overfull() then return chores.add('maps', id) end
    start_item(run)
  end
end

-- The map is being cancelled, or resumed.
function maps.steer(run)
  local items, feed = run.items, run.feed
  feed.visited, feed.retried = 0, not run.cancelling and 0 or nil
  feed.since, feed.ended_since, items.seconds_left = clock.now, 0, nil
  chores.add('maps', run.id)
end

-- An item's status has changed.
function maps.report(child)
  local run, was = runs.get(child.parent), child.counted
  if not run then return end
  local items, feed = run.items, run.feed
  maps.enlist(run, child)
  status.touch(run)
  if not runs.has_ended(child) then
    -- Or else it would keep its place, and the map from ending.
    local spent = child.status == 'paused' and spent_measure(child)
    if spent then
      cancel.run(child, string.format('It reached the budget of one item, %s=%.12g.', spent, child.budget[spent]))
    end
    if run.status == 'done' or run.status == 'failed' then status.reopen(run) end
  elseif was ~= child.counted then
    local done, failed = count(run, 'done'), count(run, 'failed')
    run.stuck, feed.ended_since = nil, feed.ended_since + 1
    items.seconds_left = math.ceil((clock.now - feed.since) / feed.ended_since * (items.total - done - failed) / 1000)
    events.emit(run, {
      type = 'item_ended', index = child.item, status = child.status, done = done, failed = failed,
      total = items.total, usd = run.usage.usd or 0, seconds_left = items.seconds_left,
    })
    chores.add('maps', run.id)
  end
end

-- One item that is paused or has failed stops no other.
function maps.set_status(run)
  local items, open = run.items, under_way(run)
  if run.cancelling then return open == 0 and status.finish_cancel(run) end
  if run.paused then return status.set(run, 'paused', run.paused, true) end
  local paused, waiting = count(run, 'agent_paused'), count(run, 'agent_asks') + count(run, 'agent_waits')
  local asks = paused + count(run, 'agent_asks') + count(run, 'agent_runs_and_asks') > 0
  local more = run.feed.visited or (has_room(run) and (run.feed.retried or items.started < items.total))
  if more or open > paused + waiting then return status.set(run, 'running', run.stuck, asks) end
  local first = runs.get(keys.open_items(run.id):first(1)[1])
  if waiting > 0 then
    return status.set(run, 'waiting', asks and 'Its items wait, some for a person.' or first.reason, asks)
  end
  if paused > 0 then return status.set(run, 'paused', 'Item ' .. first.item .. ' is paused: ' .. first.reason, true) end
  if not items.complete then return status.set(run, 'waiting', UNFINISHED) end
  if count(run, 'failed') == 0 then return status.finish(run, 'done') end
  first = runs.get(keys.failed_items(run.id):first(1)[1])
  status.finish(run, 'failed', string.format('%d of %d items failed, and resuming retries them. Item %d: %s',
    count(run, 'failed'), items.total, first.item, first.reason))
end

-- The prompts from position `at` on. The digests are of all prompts before these, and with these.
function maps.add(args)
  local run = runs.visible(args.id)
  if not run then return db.refuse('missing', args.id) end
  local items, feed = run.items, run.feed
  local total = args.at + #args.prompts
  if run.cancelling or run.status == 'cancelled' then return db.refuse('cancelled') end
  local differs = (args.at == items.total and args.before ~= feed.digest)
    or (total == items.total and args.after ~= feed.digest)
  if differs or (items.complete and total > items.total) or (args.last and total < items.total) then
    return db.refuse('differs')
  end
  for index = items.total, total - 1 do keys.prompts(run.id):set(index .. '', args.prompts[index - args.at + 1]) end
  db.spend(#args.prompts / 5)
  if total > items.total then
    local limits = {}
    for measure, each in pairs(feed.grows) do limits[measure] = run.budget[measure] + each * (total - items.total) end
    budget.change(run, limits)
    items.total, feed.digest = total, args.after
  end
  items.complete = items.complete or args.last or nil
  chores.add('maps', run.id)
end

-- As many of these items as fit into a step.
function maps.read(args)
  if not runs.visible(args.id) then return db.refuse('missing', args.id) end
  local found, answers, map = {}, {}, runs.get(args.id)
  for i, index in ipairs(args.indexes) do
    if i > 1 and db.is_full() then break end
    local child = runs.get(map.round .. '-' .. index)
    found[i] = child and {id = child.id, status = child.status, reason = child.reason} or {}
    answers[i] = child and runs.answer(child) or ''
  end
  return {items = found}, {answers = answers}
end
