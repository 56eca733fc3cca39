-- The audit reads while the fleet works, so a difference that it finds may be only its own slowness.
-- It is real if all that it rests on is still the same within one step. Only then is it mended.

local chores = require('chores')
local keys = require('keys')

local mend = ...

local function holds(cell)
  local key = keys[cell.key](cell.subject)
  if not cell.field then return (redis.call('EXISTS', key.name) == 1) == (cell.value ~= nil) end
  local found = (key.type == 'hash' and key.get or key.score)(key, cell.field)
  return found == cell.value or (found and cell.value == true)
end

local function write(cell)
  local key = keys[cell.key](cell.subject)
  if not cell.field then return key:delete() end
  if not cell.value then return key:remove(cell.field) end
  if key.type == 'hash' then key:set(cell.field, cell.value) else key:add(cell.field, cell.value) end
end

function mend.check(args)
  for _, cell in ipairs(args.seen) do
    if not holds(cell) then return false end
  end
  for _, cell in ipairs(args.writes) do write(cell) end
  if args.chore then chores.put_off(args.chore) end
  return true
end
