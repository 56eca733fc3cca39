-- Starting a run, and sending it messages. Its first turn is the body of a round with no members.

local clock = require('clock')
local db = require('db')
local events = require('events')
local history = require('history')
local indexes = require('indexes')
local interrupt = require('interrupt')
local jobs = require('jobs')
local keys = require('keys')
local metrics = require('metrics')
local prune = require('prune')
local quarantine = require('quarantine')
local rounds = require('rounds')
local runs = require('runs')
local status = require('status')

local start = ...

-- Runs with the same spec share one copy.
function start.share_spec(run, spec)
  local users = keys.spec_users(run.config.spec)
  if users:count() == 0 then keys.specs():set(run.config.spec, spec) end
  users:add(run.id, 0)
end

-- `lineage` is the `root` and `parent` task of its first turn. Returns that turn.
function start.create(id, args, lineage)
  local run = keys.run(id):put('run', args.run)
  run.id, run.status, run.usage = id, 'running', {}
  run.created, run.updated, run.order = clock.now, clock.now, clock.microseconds
  quarantine.vouch(run)
  start.share_spec(run, args.spec)
  indexes.enter(run)
  for _, message in ipairs(args.messages) do keys.log(id):push(message) end
  events.emit(run, {type = 'status', status = 'running'})
  lineage.scope, lineage.root = id, lineage.root or args.round .. '-body'
  lineage.priority, lineage.share = run.config.priority, run.config.share
  local round = rounds.create(args.round, lineage, runs.next_turn(run))
  runs.advance(run, round, {context_at = 0})
  if run.feed then run.feed.since = clock.now else rounds.arm(round) end
  return run, rounds.body(round)
end

-- If the id is taken, says by what.
function start.run(args)
  local taken = runs.get(args.id)
  if taken and not runs.visible(args.id) then return db.refuse('busy') end
  if taken then
    return {agent = taken.agent, tenant = taken.tenant, is_map = taken.items and true},
      {context = keys.run(taken.root or taken.id):get('context')}
  end
  if args.unchecked and history.is_on() then return db.refuse('history') end
  start.create(args.id, args, {root = args.root_task, parent = args.parent_task})
  metrics.count('runs', 'started', args.run.agent, 1)
  if args.context then keys.run(args.id):set('context', args.context) end
end

start.send = runs.request(function(run, args)
  if runs.has_no_model(run) then return db.refuse('no_model') end
  -- Unread messages go to Claude as one, so together they must fit the limits of a prompt.
  local unread = (keys.inbox(run.id):length() > 0 and run.unread or 0) + args.share
  if unread > 1 then return db.refuse('full') end
  run.unread = unread
  keys.inbox(run.id):push(args.blocks)
  events.emit(run, {type = 'message', text = args.text})
  if run.cancelling then
    run.reopens = true
  elseif runs.has_ended(run) then
    status.reopen(run)
  elseif args.interrupt then
    interrupt.run(run)
  end
end)

-- Earlier thinking is bound to the old prompt and tools, so it is left out from here on.
start.upgrade = runs.request(function(run, args)
  local round = runs.round(run)
  if runs.has_no_model(run) then return db.refuse('no_model') end
  if not round or runs.is_in_turn(round) or round.memo.hold_inbox then return db.refuse('busy') end
  if run.config.spec == args.digest then return end
  prune.leave_spec(run)
  run.config.spec, run.config.unsafe = args.digest, run.config.unsafe or args.unsafe or nil
  start.share_spec(run, args.spec)
  round.memo.thinking_from = keys.log(run.id):length()
  if rounds.body(round).why == 'cache' then jobs.release(rounds.body(round)) end
end)
