-- An attached app's broker hands out one message at a time. So while our pool serves a queue, that
-- queue's jobs reach it through a list here instead: a shortcut, named `turn:QUEUE` or `call:QUEUE`.

local broker = require('broker')
local keys = require('keys')
local rescue = require('rescue')

local shortcuts = ...

-- Whether a process takes from it, and whether one serves its queue only through the broker.
local function users(name)
  local found = {}
  for _, takes in pairs(keys.shortcuts():doc(name) or {}) do found[takes] = true end
  return found[true], found[false]
end

-- `served` holds true for each that this process takes from, and false for each that it goes without.
function shortcuts.announce(claimant, served)
  for name in pairs(served) do
    if not keys.shortcuts():doc(name) then keys.shortcuts():put(name, {}) end
  end
  for _, name in ipairs(keys.shortcuts():fields()) do
    local processes = keys.shortcuts():doc(name) or {}
    local took = processes[claimant]
    processes[claimant] = served[name]
    -- A dead process's message can be put back after the shortcut has closed.
    if not users(name) and (took or keys.shortcut(name):length() > 0) then
      keys.shortcut(name):delete()
      rescue.resend_all(name:match(':(.*)'))
    end
    if not next(processes) then keys.shortcuts():remove(name) end
  end
end

-- Other workers get what our pool has no room for.
function shortcuts.offer(args)
  local ours, others = users(args.name)
  local list = keys.shortcut(args.name)
  if not ours then return 'closed' end
  if others and list:length() > 0 then return 'full' end
  broker.push({queue = list.name, messages = args.messages})
  return 'taken'
end

-- With `alone`, only messages that no other worker could be given instead.
function shortcuts.depth(args)
  local depth = 0
  for _, name in ipairs({'turn:' .. args.queue, 'call:' .. args.queue}) do
    local _, others = users(name)
    if not (args.alone and others) then depth = depth + keys.shortcut(name):length() end
  end
  return {depth = depth}
end
