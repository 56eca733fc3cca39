-- A message that Claude is to read now. The reply under way ends with the text that watchers have seen,
-- and the open calls end too, but for those that may be changing something at this moment. A
-- sub-agent's round winds down in the same way, and then its run is cancelled (see turn.lua).

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local events = require('events')
local jobs = require('jobs')
local keys = require('keys')
local rounds = require('rounds')
local runs = require('runs')
local tenants = require('tenants')

local interrupt = ...
interrupt.stage = 1
interrupt.CAUSE = 'The user interrupted with a new message.'

local function text_seen(run, job)
  local pieces = {}
  for _, stored in ipairs(job.events_from and keys.events(run.id):range(job.events_from) or {}) do
    pieces[#pieces + 1] = stored:find('{"type":"text"', 1, true) == 1 and cjson.decode(stored).text or nil
  end
  db.spend(#pieces / 10)
  return table.concat(pieces)
end

local function end_reply(run, round, job)
  local text = text_seen(run, job)
  tenants.count_cut_turn(run, job)
  if round.ungathered or not text:find('%S') then
    jobs.move(job, 'idle')
    return rounds.arm(round)
  end
  local memo, log = cjson.decode(cjson.encode(round.memo)), keys.log(run.id)
  local after = rounds.create_after(job, redis.sha1hex(round.id):sub(1, 16), runs.next_turn(run))
  job.ended, memo.cut_off = clock.now, nil
  jobs.move(job, 'done')
  runs.advance(run, after, memo)
  after.reply_at = log:length()
  log:push('{"role":"assistant","content":[{"type":"text","text":' .. cjson.encode(text) .. '}]}')
  events.emit(run, {type = 'reply', turn = run.turn, stop_reason = 'interrupted', calls = 0})
  rounds.arm(after)
end

local function wind_down(run, round, how)
  round.winds_down, round.interrupted = how, 0
  chores.add('interrupt', run.id)
end

-- A call that was spared has stopped running, and has no outcome yet.
function interrupt.look_again(run, round, job)
  round.interrupted = math.min(round.interrupted or job.index, job.index)
  chores.add('interrupt', run.id)
end

function interrupt.run(run)
  local round = runs.round(run)
  if not round then return end
  if round.open > 0 then return wind_down(run, round, round.winds_down or 'to_read') end
  -- While Claude's turn is open on the server, the API takes no message.
  if runs.is_in_turn(round) and not round.memo.hold_inbox then
    end_reply(run, round, rounds.body(round))
  end
end

local function end_call(job)
  local is_acting = job.state == 'running' and not (job.read_only or job.needs_approval or job.delegates)
  if is_acting or job.in_review then return end
  local child = job.why == 'agent' and runs.get(job.child)
  local round = child and runs.round(child)
  if round and round.open > 0 then return wind_down(child, round, 'to_stop') end
  jobs.cancel(job, interrupt.CAUSE)
end

function interrupt.attend(id)
  local run = runs.get(id)
  local round = run and runs.round(run)
  if round and not rounds.walk(round, 'interrupted', end_call) then chores.add('interrupt', id) end
end
