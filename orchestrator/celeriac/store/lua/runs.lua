-- Runs, on top of the engine. A run is a scope with a chain of rounds: each reply opens one, whose
-- members are its calls and whose body is the next turn. `run.round` is the newest.

local clock = require('clock')
local db = require('db')
local excerpts = require('excerpts')
local history = require('history')
local jobs = require('jobs')
local keys = require('keys')
local rounds = require('rounds')

local runs = ...
local ENDED = {done = true, failed = true, cancelled = true}

function runs.get(id)
  local run = id and keys.run(id):doc('run')
  if run then run.id = id end
  return run
end

-- The top-level run that this one belongs to, which may be itself.
function runs.root(run)
  return runs.get(run.root) or run
end

-- Not while its family is being imported or removed.
function runs.visible(id)
  local run = runs.get(id)
  local root = run and runs.root(run)
  return run and not (root.importer or root.removed) and run or nil
end

-- Before anything changes in a family that may have ended.
function runs.will_change(run)
  local root = runs.root(run)
  if root.copy then history.changed(root) end
end

function runs.of(job)
  local round = jobs.round(job)
  return not round.disposable and runs.get(round.scope) or nil
end

function runs.has_ended(run)
  return ENDED[run.status]
end

function runs.has_no_model(run)
  return run.items or run.config.program
end

-- A request is out, and its reply is not stored yet.
function runs.is_in_turn(round)
  local body = rounds.body(round)
  return body.state == 'running' or body.batch or body.replied
end

-- The run, and then each run above it.
function runs.upwards(run)
  return function(_, last)
    if not last then return run end
    return runs.get(last.parent)
  end
end

function runs.next_turn(run)
  return {kind = 'turn', name = run.agent, queue = run.config.queue, safe = true, limits = run.config.limits}
end

function runs.advance(run, round, memo)
  round.memo, round.moved_at = memo, clock.now
  run.round, run.turn = round.id, keys.rounds(run.id):length()
  keys.rounds(run.id):push(round.id)
end

function runs.answer(run)
  local answer = run.status == 'done' and keys.data(run.round):get('answer') or nil
  return answer and answer:byte() == 0 and excerpts.read(run, answer) or answer
end

-- Its newest round, unless that is missing or has lost its turn.
function runs.round(run)
  local round = rounds.get(run.round)
  return round and rounds.body(round) and round
end

-- An op by which a caller steers a run. One that is sent again after a lost reply must not act on
-- what has happened since, so each leaves the mark `args.request`.
function runs.request(act)
  return function(args)
    local run = runs.visible(args.id)
    if not run then return db.refuse('missing', args.id) end
    if keys.run(run.id):get(args.request) then return end
    runs.will_change(run)
    local refusal = act(run, args)
    if not refusal then keys.run(run.id):set(args.request, 1) end
    return refusal
  end
end
