-- A budget covers a run and all below it. A turn reserves its share before it starts, and so does a
-- call that would start a sub-agent, for that one's first turn. The share is one turn, and as many
-- tokens and dollars as the dearest turn so far.
--
-- What is spent pauses a run. What is only reserved makes it wait, in a line at the budget's owner.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local metrics = require('metrics')
local runs = require('runs')
local status = require('status')

local budget = ...
budget.stage = 2
local MEASURES = {'turns', 'tokens', 'usd'}
local LOOK_AGAIN = 1000
local SPENT = 'Run %s reached its budget of %s=%.12g. Resume it with a larger one.'

function budget.amounts(usage)
  local tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0)
    + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
  return {turns = usage.turns or 0, tokens = tokens, usd = usage.usd or 0}
end

-- How many more turns fit within these limits and, if none does, the measure that is spent.
function budget.fit(limits, usage, dearest)
  local spent, fit = budget.amounts(usage), math.huge
  for _, measure in ipairs(MEASURES) do
    local limit, share = limits[measure], measure == 'turns' and 1 or (dearest or {})[measure] or 0
    if limit and spent[measure] >= limit then return 0, measure end
    if limit and share > 0 then fit = math.min(fit, math.ceil((limit - spent[measure]) / share)) end
  end
  return fit
end

-- How many more turns may start, and the reason if the budget is spent.
local function room(owner)
  local fit, spent = budget.fit(owner.budget, owner.usage, owner.dearest)
  if spent then return 0, string.format(SPENT, owner.id, spent, owner.budget[spent]) end
  return fit - keys.reserved(owner.id):count()
end

local function pause(job, reason)
  local run = runs.of(job)
  if job.kind == 'turn' then jobs.move(job, 'idle') else jobs.move(job, 'held', 'paused') end
  if run then status.pause(run, reason) end
end

function budget.hand_over(run, job)
  job.reserved = true
  for owner in runs.upwards(run) do keys.reserved(owner.id):add(job.id, 0) end
end

function budget.release(run, job)
  job.reserved = nil
  for owner in runs.upwards(run) do
    keys.reserved(owner.id):remove(job.id)
    if owner.has_line then chores.add('budget', owner.id) end
  end
end

-- False if the job may not start; it has then been moved.
function budget.reserve(run, job)
  if job.reserved then budget.release(run, job) end
  local short
  for owner in runs.upwards(run) do
    local turns, reason = room(owner)
    if reason then return pause(job, reason) end
    short = short or (turns <= 0 and owner)
  end
  if not short then
    budget.hand_over(run, job)
    return true
  end
  -- Turns go before new sub-agents, so that those under way can finish.
  jobs.hold(job, 'budget', 'budget:' .. short.id, job.kind == 'turn' and 0 or clock.now)
  short.has_line = true
  chores.add('budget', short.id)
end

function budget.attend(id)
  local owner, line = runs.get(id), 'budget:' .. id
  local turns, reason = math.huge, nil
  if owner then turns, reason = room(owner) end
  while reason or turns > 0 do
    if db.is_overfull() then return chores.add('budget', id) end
    local next_up = jobs.first_in(line, reason and 100 or math.min(turns, 100))
    if not next_up[1] then break end
    for _, job in ipairs(next_up) do
      if reason then pause(job, reason) else jobs.release(job) end
    end
    turns = turns - #next_up
  end
  if keys.line(line):count() > 0 then return chores.add_at(clock.now + LOOK_AGAIN, 'budget', id) end
  chores.clear('budget', id)
  if owner then owner.has_line = nil end
end

-- `usage` is an attempt's total so far, of which `before` is counted already.
function budget.add(total, usage, before)
  for name, amount in pairs(usage) do total[name] = (total[name] or 0) + amount - (before[name] or 0) end
  return total
end

function budget.dearer(dearest, usage)
  local cost = budget.amounts(usage)
  dearest = dearest or {tokens = 0, usd = 0}
  return {tokens = math.max(dearest.tokens, cost.tokens), usd = math.max(dearest.usd, cost.usd)}
end

function budget.spend(run, job, usage, before)
  job.usage = budget.add(job.usage or {}, usage, before)
  for payer in runs.upwards(run) do
    budget.add(payer.usage, usage, before)
    if payer.items and not payer.dearest then chores.add('maps', payer.id) end
    payer.dearest = budget.dearer(payer.dearest, usage)
  end
  for name, amount in pairs(budget.add({}, usage, before)) do
    if amount ~= 0 then metrics.count('usage', name, run.agent, amount) end
  end
end

-- Returns a refusal, if the limits cannot apply.
function budget.change(run, limits)
  if limits.usd and (run.usage.unpriced or 0) > 0 then return db.refuse('unpriced') end
  for name, limit in pairs(limits) do run.budget[name] = limit end
  if run.has_line then chores.add('budget', run.id) end
end
