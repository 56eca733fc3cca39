-- A hash within a transaction. A field is bytes, or a JSON document. Change a document as you
-- like: at the end it is compared with what was read, and written if it differs.

local db = require('db')

local hash = ...
local Hash = {type = 'hash'}
Hash.__index = Hash

function hash.open(name)
  return db.track(setmetatable({name = name, stored = {}, changes = {}, docs = {}}, Hash))
end

local function stored(self, field)
  local value = self.stored[field]
  if value == nil then
    value = not self.deleted and redis.call('HGET', self.name, field)
    self.stored[field], self.read = value, true
    if value then db.spend(0, #value) end
  end
  return value
end

-- A document's `id` follows from where it lives, and is not stored.
local function encode(doc)
  local id = doc.id
  doc.id = nil
  local encoded = cjson.encode(doc)
  doc.id = id
  return encoded
end

function Hash:get(field)
  if self.docs[field] then return encode(self.docs[field]) end
  local value = self.changes[field]
  if value == nil then value = stored(self, field) end
  return value or nil
end

-- The fields STEM0, STEM1 and so on, up to `count` of them.
function Hash:get_many(stem, count)
  local fields = {}
  for i = 1, count do fields[i] = stem .. (i - 1) end
  local found = count > 0 and redis.call('HMGET', self.name, unpack(fields)) or {}
  for i, field in ipairs(fields) do
    if self.docs[field] or self.changes[field] ~= nil then found[i] = self:get(field) end
    found[i] = found[i] or ''
    db.spend(0.1, #found[i])
  end
  return found
end

function Hash:set(field, value)
  self.changes[field], self.docs[field] = value .. '', nil
  db.spend(0, #self.changes[field])
end

function Hash:remove(field)
  self.changes[field], self.docs[field] = false, nil
end

-- One that cannot be read counts as missing, so that it stops nothing but its own run.
function Hash:doc(field)
  local doc = self.docs[field]
  if doc then return doc end
  local raw = self:get(field)
  if not raw then return nil end
  local ok, decoded = pcall(cjson.decode, raw)
  return ok and type(decoded) == 'table' and self:put(field, decoded) or nil
end

function Hash:put(field, doc)
  self.docs[field] = doc
  db.spend(1)
  return doc
end

function Hash:fields()
  local found, seen = {}, {}
  local function offer(field)
    if not seen[field] and (self.docs[field] or self.changes[field] ~= false) then found[#found + 1] = field end
    seen[field] = true
  end
  self.read = true
  for _, field in ipairs(self.deleted and {} or redis.call('HKEYS', self.name)) do offer(field) end
  for field in pairs(self.changes) do offer(field) end
  for field in pairs(self.docs) do offer(field) end
  return found
end

function Hash:delete()
  self.deleted, self.stored, self.changes, self.docs = true, {}, {}, {}
end

local function equal(a, b)
  if type(a) ~= 'table' or type(b) ~= 'table' then return a == b end
  for key, value in pairs(a) do
    if key ~= 'id' and not equal(value, b[key]) then return false end
  end
  for key in pairs(b) do
    if a[key] == nil then return false end
  end
  return true
end

function Hash:list_writes(writes)
  for field, doc in pairs(self.docs) do
    local encoded, before = encode(doc), self.stored[field]
    -- The same document can come out with its fields in another order.
    local same = before and #before == #encoded and (before == encoded or equal(doc, cjson.decode(before)))
    self.changes[field] = not same and encoded or nil
  end
  local set, removed = {}, {}
  for field, value in pairs(self.changes) do
    if value then
      set[#set + 1], set[#set + 2] = field, value
    else
      removed[#removed + 1] = field
    end
  end
  if set[1] then writes[#writes + 1] = {'HSET', self.name, set} end
  if removed[1] then writes[#writes + 1] = {'HDEL', self.name, removed} end
end
