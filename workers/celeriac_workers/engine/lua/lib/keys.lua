-- `keys.round(id)` is that key, opened in this transaction. The keys themselves are declared in
-- Python, in each layer's keys.py, from which script.py makes `key_types`.

local db = require('db')
local key_types = require('key_types')

local keys = ...

setmetatable(keys, {__index = function(_, name)
  local open, opened = require(key_types.of[name]).open, {}
  keys[name] = function(subject)
    local key = opened[subject or '']
    if not key then
      key = open(subject and db.prefix .. name .. ':' .. subject or db.prefix .. name)
      opened[subject or ''] = key
    end
    return key
  end
  return keys[name]
end})
