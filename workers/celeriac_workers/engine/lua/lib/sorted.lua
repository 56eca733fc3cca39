-- A sorted set within a transaction.

local db = require('db')

local sorted = ...
local Sorted = {type = 'zset'}
Sorted.__index = Sorted

function sorted.open(name)
  return db.track(setmetatable({name = name, changes = {}}, Sorted))
end

local function stored(self, member)
  self.read = true
  return tonumber(redis.call('ZSCORE', self.name, member))
end

function Sorted:score(member)
  local score = self.changes[member]
  if score == nil then score = stored(self, member) end
  return score or nil
end

local function change(self, member, score)
  if self.size then self.size = self.size + (score and 1 or 0) - (self:score(member) and 1 or 0) end
  self.changes[member] = score
end

function Sorted:add(member, score)
  assert(score == score + 0, 'a score must be a number')
  change(self, member, score)
end

function Sorted:remove(member)
  change(self, member, false)
end

function Sorted:delete()
  self.deleted, self.changes, self.size = true, {}, 0
end

function Sorted:count()
  if not self.size then
    self.size, self.read = redis.call('ZCARD', self.name), true
    for member, score in pairs(self.changes) do
      self.size = self.size + (score and 1 or 0) - (stored(self, member) and 1 or 0)
    end
  end
  return self.size
end

-- The `limit` lowest members with a score of at most `most`, and their scores by member.
function Sorted:first(limit, most)
  local members, scores, changed = {}, {}, 0
  for member, score in pairs(self.changes) do
    changed = changed + 1
    if score and score <= (most or score) then members[#members + 1], scores[member] = member, score end
  end
  local unsorted, wanted, offset = members[1], #members + limit, 0
  self.read = true
  while #members < wanted do
    local page = wanted - #members + math.min(offset, changed)
    local found =
      redis.call('ZRANGE', self.name, '-inf', most or '+inf', 'BYSCORE', 'LIMIT', offset, page, 'WITHSCORES')
    for i = 1, #found, 2 do
      local member = found[i]
      if self.changes[member] == nil then members[#members + 1], scores[member] = member, tonumber(found[i + 1]) end
    end
    if #found < 2 * page then break end
    offset = offset + page
  end
  if unsorted then
    table.sort(members, function(a, b) return scores[a] < scores[b] or (scores[a] == scores[b] and a < b) end)
  end
  for i = #members, limit + 1, -1 do members[i] = nil end
  return members, scores
end

function Sorted:list_writes(writes)
  local added, removed = {}, {}
  for member, score in pairs(self.changes) do
    if score then
      added[#added + 1], added[#added + 2] = score, member
    else
      removed[#removed + 1] = member
    end
  end
  if added[1] then writes[#writes + 1] = {'ZADD', self.name, added} end
  if removed[1] then writes[#writes + 1] = {'ZREM', self.name, removed} end
end
