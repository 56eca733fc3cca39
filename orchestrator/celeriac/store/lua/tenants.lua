-- What each tenant has spent, by day and agent, and its budgets. A tenant is known by its `share`, a
-- digest of its name. Turns reserve their part as in budget.lua. Those that find the budget reserved
-- wait in the line `tenant`, and those that find it spent wait in `spent`, with their runs paused.

local budget = require('budget')
local chores = require('chores')
local clock = require('clock')
local db = require('db')
local jobs = require('jobs')
local keys = require('keys')
local runs = require('runs')
local status = require('status')

local tenants = ...
tenants.stage = 2

local DAY, LOOK_AGAIN = 86400000, 1000
local SPENT = "Its tenant has reached its budget of %s=%.12g a %s. It goes on when that is raised or renewed."
local UNPRICED = "Its tenant has a budget in dollars, and has used a model with no known price. " ..
  "Give that in prices=, and set the budget again."
local today = math.floor(clock.now / DAY)

-- The day on which this month began, in UTC. Counted in years that begin in March and cycles of 400.
local function first_of_month()
  local in_cycle = (today + 719468) % 146097
  local floor = math.floor
  local year = floor((in_cycle - floor(in_cycle / 1460) + floor(in_cycle / 36524) - floor(in_cycle / 146096)) / 365)
  local in_year = in_cycle - (365 * year + floor(year / 4) - floor(year / 100))
  return today - (in_year - floor((153 * floor((5 * in_year + 2) / 153) + 2) / 5))
end

local BEGAN = {day = today, month = first_of_month()}

local function open(share, name)
  local tenant = keys.tenants():doc(share) or keys.tenants():put(share, {name = name, budgets = {}})
  for period, began in pairs(BEGAN) do
    if (tenant[period] or {}).began ~= began then tenant[period] = {began = began, usage = {}} end
  end
  return tenant
end

local function room(share)
  local tenant, turns = open(share), math.huge
  for period, limits in pairs(tenant.budgets) do
    local fit, spent = budget.fit(limits, tenant[period].usage, tenant.dearest)
    if spent then return 0, string.format(SPENT, spent, limits[spent], period) end
    if limits.usd and (tenant[period].usage.unpriced or 0) > 0 then return 0, UNPRICED end
    -- Until a turn has shown what one costs, they go one at a time.
    turns = math.min(turns, tenant.dearest and tenant.dearest.tokens > 0 and fit or 1)
  end
  return turns - keys.promised(share):count()
end

local function has_budget(run)
  local tenant = run.tenant and keys.tenants():doc(run.config.share)
  return tenant and next(tenant.budgets)
end

local function hold(job, share, reason)
  local run = runs.of(job)
  jobs.hold(job, 'tenant', (reason and 'spent:' or 'tenant:') .. share, job.created)
  if run and not run.quarantined then status.pause(run, reason) end
end

-- False if the turn may not start; it has then been moved.
function tenants.has_room(run, job)
  if not has_budget(run) then return true end
  local turns, reason = room(run.config.share)
  if turns > 0 then return true end
  hold(job, run.config.share, reason)
  chores.add('tenants', run.config.share)
end

function tenants.reserve(run, job)
  if has_budget(run) then
    job.promised = run.config.share
    keys.promised(job.promised):add(job.id, 0)
  end
  return true
end

function tenants.release(job)
  keys.promised(job.promised):remove(job.id)
  chores.add('tenants', job.promised)
  job.promised = nil
end

function tenants.spend(run, usage, before)
  local days, field = keys.usage(run.config.share or 'none'), today .. '|' .. run.agent
  budget.add(days:doc(field) or days:put(field, {}), usage, before)
  if not run.tenant then return end
  local tenant = open(run.config.share, run.tenant)
  for period in pairs(BEGAN) do budget.add(tenant[period].usage, usage, before) end
  tenant.dearest = budget.dearer(tenant.dearest, usage)
end

-- A turn is being stopped. If its reply has not begun, its request may have gone out all the same.
function tenants.count_cut_turn(run, job)
  if job.state ~= 'running' or job.reported or run.config.economy or run.config.program then return end
  budget.spend(run, job, {turns = 1}, {})
  tenants.spend(run, {turns = 1}, {})
end

function tenants.set_budget(args)
  local tenant = open(args.share, args.name)
  tenant.budgets[args.per], tenant[args.per].usage.unpriced = args.budget, nil
  chores.add('tenants', args.share)
end

function tenants.attend(share)
  local turns, reason = room(share)
  local waiting, spent = 'tenant:' .. share, 'spent:' .. share
  repeat
    if db.is_overfull() then return chores.add('tenants', share) end
    local moved = jobs.first_in(reason and waiting or spent, 50)
    for _, job in ipairs(moved) do hold(job, share, reason) end
  until not moved[1]
  while turns > 0 do
    if db.is_overfull() then return chores.add('tenants', share) end
    local next_up = jobs.first_in(waiting, math.min(turns, 50))
    if not next_up[1] then break end
    for _, job in ipairs(next_up) do jobs.release(job) end
    turns = turns - #next_up
  end
  if keys.line(waiting):count() > 0 then return chores.add_at(clock.now + LOOK_AGAIN, 'tenants', share) end
  if keys.line(spent):count() > 0 then return chores.add_at((today + 1) * DAY, 'tenants', share) end
  chores.clear('tenants', share)
end
