-- A run's status and reason. While it is live, they follow from the counts of its newest round.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local events = require('events')
local history = require('history')
local indexes = require('indexes')
local keys = require('keys')
local maps = require('maps')
local metrics = require('metrics')
local notify = require('notify')
local quarantine = require('quarantine')
local rounds = require('rounds')
local runs = require('runs')
local subagents = require('subagents')
local tasks = require('tasks')

local status = ...
status.stage = 4
local touched = {}

-- The counts under which nothing is being done for a call, with what it then waits for.
local DORMANT = {
  {'approval', 'an approval'}, {'lost', 'a decision on a call whose outcome is unknown'},
  {'deferred', 'the outcome of a deferred call'}, {'sleep', 'the end of a sleep'},
  {'agent_asks', 'a decision or an outcome, in a sub-agent or a program'},
  {'agent_waits', 'a sub-agent or a program that waits'}, {'order'},
}
local IN_A_BATCH = 'It waits for its reply from a Message Batch, which can take up to a day.'
local DAMAGED = 'Part of its data is missing from Redis, so it cannot go on. Prune it, or import an export of it.'

function status.touch(run)
  if not touched[run] then chores.add('status', run.id) end
  touched[run] = true
end

-- Count a call of a round under a label, or under none. A map counts its items in the same way.
function status.count(job, round, label)
  if job.counted == label then return end
  local counts = round.counts or {}
  if job.counted then counts[job.counted] = counts[job.counted] > 1 and counts[job.counted] - 1 or nil end
  if label then counts[label] = (counts[label] or 0) + 1 end
  job.counted, round.counts = label, counts
end

function status.set(run, new, reason, asks)
  asks = asks or nil
  local news = run.notice == 'due' or (run.status ~= new and new ~= 'running' and new ~= 'waiting')
  run.notice = asks and run.notice and 'sent' or nil
  if news and run.config.notify then notify.send(run, new) end
  if run.status == new and run.asks == asks and run.reason == reason then return end
  local was, asked, explains = run.status, run.asks, new == 'running' and reason and reason ~= run.reason
  runs.will_change(run)
  indexes.leave_status(run)
  run.status, run.reason, run.asks, run.updated = new, reason, asks, clock.now
  indexes.enter_status(run)
  if asked ~= asks then indexes.rank(run) end
  if was ~= new or explains then events.emit(run, {type = 'status', status = new, reason = reason}) end
  if was ~= new then db.publish('status:' .. run.id, new) end
  if was ~= new and runs.has_ended(run) and not run.parent then metrics.count('runs', new, run.agent, 1) end
  if run.task and runs.has_ended(run) then tasks.finish(run) end
  if run.item then maps.report(run) elseif run.parent then subagents.report(run) end
end

function status.pause(run, reason)
  run.paused = reason
  status.touch(run)
end

function status.finish(run, new, reason)
  run.paused, run.quarantined, run.stuck, run.cancelling = nil, nil, nil, nil
  status.set(run, new, reason)
end

-- Let an ended or paused run take its next turn.
function status.reopen(run)
  if runs.has_ended(run) then
    quarantine.vouch(run)
    status.set(run, 'running')
  end
  local round = runs.round(run)
  if round and not run.items then rounds.arm(round) end
  status.touch(run)
end

function status.finish_cancel(run)
  local reopens = run.reopens
  run.reopens = nil
  status.finish(run, 'cancelled', run.cancelling)
  if reopens then status.reopen(run) end
end

function status.attend(id)
  local run = runs.get(id)
  if not run then return end
  touched[run] = nil
  if runs.has_ended(run) then return end
  if run.items then return maps.set_status(run) end
  local round = runs.round(run)
  if run.cancelling then return (not round or round.open == 0) and status.finish_cancel(run) end
  if not round then return status.finish(run, 'failed', DAMAGED) end
  local counts = round.counts or {}
  local pause = run.paused or (counts.agent_paused and (round.stall or 'A sub-agent is paused.'))
  if pause then return status.set(run, 'paused', pause, true) end
  if run.config.economy and rounds.body(round).batch then return status.set(run, 'waiting', IN_A_BATCH) end
  local asks = counts.approval or counts.lost or counts.deferred or counts.agent_asks or counts.agent_runs_and_asks
  local dormant, awaited = 0, {}
  for _, kind in ipairs(DORMANT) do
    if counts[kind[1]] then dormant, awaited[#awaited + 1] = dormant + counts[kind[1]], kind[2] end
  end
  if round.open == 0 or dormant < round.open then return status.set(run, 'running', run.stuck, asks and true) end
  status.set(run, 'waiting', 'It waits for ' .. table.concat(awaited, ', and for ') .. '.', asks and true)
end

-- The run, and how long nothing has moved in it.
function status.read(args)
  local run = runs.visible(args.id)
  if not run then return db.refuse('missing', args.id) end
  if runs.root(run).copy == 'kept' then history.touch(runs.root(run)) end
  local round = run.status == 'running' and runs.round(run)
  if not round and not runs.has_ended(run) and not runs.round(run) then status.attend(run.id) end
  local busy = not round or (round.counts or {}).running or rounds.body(round).state == 'running'
  local still_since = not busy and (round.moved_at or 0) or nil
  return {now = clock.now, still_since = still_since},
    {doc = keys.run(run.id):get('run'), answer = args.with_answer and runs.answer(run) or nil}
end

-- A reader has worked out why the run is not moving.
function status.explain(args)
  local run = runs.visible(args.id)
  local round = run and run.status == 'running' and runs.round(run)
  if round and (round.moved_at or 0) == args.still_since then
    run.stuck = args.reason
    status.touch(run)
  end
end
