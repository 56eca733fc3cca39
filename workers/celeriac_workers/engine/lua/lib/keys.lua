-- `keys.round(id)` is that key, opened in this transaction. The keys themselves are declared in
-- Python, in each layer's keys.py, from which script.py makes `key_types`.

local db = require('db')
local key_types = require('key_types')

local keys = {}

for name, kind in pairs(key_types.all) do
  local opened
  keys[name] = function(subject)
    opened = opened or {}
    local key = opened[subject or '']
    if not key then
      key = require(kind).open(subject and db.prefix .. name .. ':' .. subject or db.prefix .. name)
      opened[subject or ''] = key
    end
    return key
  end
end

return keys
