-- Whether a job may start now, and what a turn is told when it does.

local function over_budget(run)
  local usage, budget = run.usage, run.budget
  local tokens = 0
  for name, amount in pairs(usage) do
    if name:match('_tokens$') then tokens = tokens + amount end
  end
  for _, line in ipairs({{'turns', usage.turns}, {'tokens', tokens}, {'usd', usage.usd}}) do
    local limit = budget[line[1]]
    if limit and (line[2] or 0) >= limit then
      return string.format('Run %s reached its budget of %s=%.12g. Resume it with a larger one.', run.id, line[1], limit)
    end
  end
  return run.parent and runs.get(run.parent) and over_budget(runs.get(run.parent))
end

-- A cache entry can be read only once the reply that writes it has begun, so one sub-agent goes
-- first and its siblings follow.
local function cache_is_cold(run)
  local key = prefix .. 'warming:' .. run.spec
  local warmer = call('SET', key, run.id, 'NX', 'GET', 'PX', 10000)
  return warmer and warmer ~= run.id and warmer ~= ''
end

function runs.cache_is_warm(run)
  if run.parent and run.turn == 0 then call('SET', prefix .. 'warming:' .. run.spec, '', 'PX', 240000) end
end

local function admit_turn(run, job)
  local pause, cooldown = run.paused or over_budget(run), read('meta', 'cooldown')
  if pause then
    runs.pause(run, pause)
    jobs.move(job, 'idle')
  elseif cooldown and cooldown.ends > now then
    jobs.postpone(job, cooldown.ends - now + math.random(1000), 'the API is limiting this fleet')
  elseif run.parent and run.turn == 0 and cache_is_cold(run) then
    jobs.postpone(job, 100, 'a sibling is filling the prompt cache')
  else
    return true
  end
end

function hooks.admit(job)
  local run = runs.of(job)
  if job.slot == 'body' then return admit_turn(run, job) end
  if not (run and run.halted) then return true end
  jobs.move(job, 'held', 'halt')
end

-- Each member's document and the start of its outcome: enough to fill `budget` bytes when they
-- are shared fairly, so a round of huge results costs no more to load than a round of small ones.
function runs.attach_outcomes(round, budget)
  write_documents()
  local docs, data, cap = prefix .. 'round:' .. round.id, prefix .. 'data:' .. round.id, budget
  if round.bytes > budget then
    local sizes = {}
    for slot = 0, round.size - 1 do sizes[slot + 1] = call('HSTRLEN', data, 'out:' .. slot) end
    table.sort(sizes)
    for i, size in ipairs(sizes) do
      cap = math.floor(budget / (#sizes - i + 1))
      if size > cap then break end
      budget = budget - size
    end
  end
  attach(call('HGET', data, 'plan'))
  for slot = 0, round.size - 1 do
    attach(call('HGET', docs, slot))
    attach(call('HGET', data, 'out:' .. slot):sub(1, cap + 1000))
  end
end

function ops.outcomes(args)
  runs.attach_outcomes(rounds.get(args.round), args.budget)
end

local function attach_list(key, from)
  local items = call('LRANGE', prefix .. key, from, -1)
  for _, item in ipairs(items) do attach(item) end
  return #items
end

-- A turn's blobs, after the engine's two: the live log, the inbox, then the outcomes to gather.
function hooks.brief(job, grant)
  local run = runs.of(job)
  grant.trace = run and run.trace
  if job.slot ~= 'body' then return end
  local round = rounds.get(job.round)
  grant.spec, grant.turn, grant.memo, grant.waited = run.spec, run.turn, round.memo, job.sent - job.created
  grant.log = attach_list('log:' .. run.id, round.memo.live)
  grant.inbox = round.memo.hold_inbox and 0 or attach_list('inbox:' .. run.id, 0)
  if round.ungathered then
    grant.gather = run.results_bytes
    runs.attach_outcomes(round, run.results_bytes)
  end
end
