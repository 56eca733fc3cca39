-- A list within a transaction. It changes at its end and shrinks from its start. Positions count from 0.

local db = require('db')

local list = ...
local List = {type = 'list'}
List.__index = List

function list.open(name)
  return db.track(setmetatable({name = name, added = {}, dropped = 0}, List))
end

local function stored_length(self)
  self.stored, self.read = self.stored or redis.call('LLEN', self.name), true
  return self.stored
end

function List:length()
  return stored_length(self) + #self.added - self.dropped
end

-- Up to `count` items from position `from`; all the rest if there is no count.
function List:range(from, count)
  local stored, first = stored_length(self), from + self.dropped
  local last = math.min(first + (count or math.huge), stored + #self.added) - 1
  local items = first < stored and first <= last and redis.call('LRANGE', self.name, first, math.min(last, stored - 1))
    or {}
  for i = math.max(first, stored), last do items[#items + 1] = self.added[i - stored + 1] end
  for _, item in ipairs(items) do db.spend(0, #item) end
  return items
end

function List:push(item)
  self.added[#self.added + 1] = item .. ''
  db.spend(0, #item)
end

-- Put these items in place of all from position `from` on. Not for a list that shrinks.
function List:rewrite(from, items)
  if from < stored_length(self) then self.stored, self.cut, self.added = from, true, {} end
  for i = #self.added, from - self.stored + 1, -1 do self.added[i] = nil end
  for _, item in ipairs(items) do self.added[#self.added + 1] = item end
end

function List:drop(count)
  self.dropped = self.dropped + math.min(count, self:length())
end

function List:delete()
  self.deleted, self.stored, self.added, self.dropped = true, 0, {}, 0
end

function List:list_writes(writes)
  if self.cut then writes[#writes + 1] = {'LTRIM', self.name, self.stored > 0 and {0, self.stored - 1} or {1, 0}} end
  if self.added[1] then writes[#writes + 1] = {'RPUSH', self.name, self.added} end
  if self.dropped > 0 then writes[#writes + 1] = {'LTRIM', self.name, {self.dropped, -1}} end
end
