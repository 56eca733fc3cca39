-- A worker process shows that it lives, and others judge whether it does. A killed process drops
-- its subscription at once, while a busy one keeps it.

local chores = require('chores')
local claims = require('claims')
local clock = require('clock')
local db = require('db')
local keys = require('keys')
local shortcuts = require('shortcuts')

local beat = ...
local now = clock.now

local SILENCE = 30000  -- without a heartbeat, while still subscribed
local ABSENCE = 2000   -- how long a process must look dead before it is

-- Where a full Redis does not let it subscribe, or PUBSUB is refused, its heartbeat alone counts.
local function is_subscribed(id, claimant)
  local counted = redis.pcall('PUBSUB', 'NUMSUB', db.prefix .. 'claimant:' .. id)
  return claimant.cannot_subscribe or counted.err ~= nil or counted[2] > 0
end

local function looks_alive(id, claimant)
  return now - claimant.beat < SILENCE and is_subscribed(id, claimant)
end

function beat.is_alive(id)
  local claimant = keys.claimants():doc(id)
  return claimant and looks_alive(id, claimant)
end

-- A failover can leave Redis and the process with different claims.
local function reconcile(args)
  for _, token in ipairs(keys.claims(args.claimant):fields()) do
    -- A beat knows nothing of the claims that followed it.
    if tonumber(token:match('%d+$')) <= args.serial and not args.tokens[token] then chores.add('claims', token) end
  end
  local stale = {}
  for token, id in pairs(args.tokens) do
    if id ~= '' and not claims.job({job = id, token = token}) then stale[#stale + 1] = token end
  end
  return db.listed(stale)
end

function beat.send(args)
  local claimant = claims.claimant(args.claimant)
  claimant.beat, claimant.absent_since, claimant.cannot_subscribe = now, nil, args.cannot_subscribe or nil
  if args.about and keys.workers():get(args.claimant) ~= args.about then
    keys.workers():set(args.claimant, args.about)
  end
  if args.shortcuts then shortcuts.announce(args.claimant, args.shortcuts) end
  return {subscribed = is_subscribed(args.claimant, claimant), stale = args.tokens and reconcile(args)}
end

-- Its record stays for as long as it has claims, so none can be forgotten.
function beat.retire(args)
  local tokens = keys.claims(args.claimant):fields()
  for _, token in ipairs(tokens) do chores.add('claims', token) end
  keys.workers():remove(args.claimant)
  keys.serves():remove(args.claimant)
  shortcuts.announce(args.claimant, {})
  if not tokens[1] then keys.claimants():remove(args.claimant) end
end

-- After a gap in the checks, absences count afresh, because in an outage nobody could answer.
-- Returns whether any process has claims, and when the next absence will have lasted long enough.
function beat.check_all(gap)
  local busy, verdict_at = false, nil
  for _, id in ipairs(keys.claimants():fields()) do
    local claimant = claims.claimant(id)
    busy = busy or redis.call('EXISTS', keys.claims(id).name) == 1
    if looks_alive(id, claimant) then
      claimant.absent_since = nil
    elseif gap > ABSENCE or not claimant.absent_since then
      claimant.absent_since = math.max(now, claimant.absent_since or 0)
    end
    if claimant.absent_since and now - claimant.absent_since >= ABSENCE then
      beat.retire({claimant = id})
    elseif claimant.absent_since then
      busy, verdict_at = true, math.min(verdict_at or math.huge, claimant.absent_since + ABSENCE)
    end
  end
  return busy, verdict_at
end

-- What each live worker process says of itself.
function beat.fleet()
  local about = {}
  for _, id in ipairs(keys.workers():fields()) do
    if beat.is_alive(id) then about[#about + 1] = keys.workers():get(id) end
  end
  return {}, {about = about}
end
