-- Work that follows from a change: `chores.add('limits', name)` has limits.lua's `attend(name)` called
-- before the transaction ends. What does not fit into this step is stored as a timer and handed to
-- the caller, who goes on with it at once; the rescuer does if the caller is gone.
--
-- So `attend` looks at its subject, does what is due, and is harmless when nothing is.

local clock = require('clock')
local db = require('db')
local keys = require('keys')
local upkeep = require('upkeep')

local chores = ...

-- A file's `stage` orders its chores. Those of the last stage are small, and are never put off.
local LAST_STAGE = 4
local BACKSTOP = 2000

local waiting, heads, known = {{}, {}, {}, {}}, {1, 1, 1, 1}, {}
local left = {}

function chores.add(file, subject)
  local name = file .. '|' .. subject
  if not known[name] then
    known[name] = true
    table.insert(waiting[require(file).stage], name)
  end
end

function chores.add_at(due, file, subject)
  keys.timers():add(file .. '|' .. subject, due)
  upkeep.look_by(due)
end

function chores.clear(file, subject)
  keys.timers():remove(file .. '|' .. subject)
end

local function attend(name, timed)
  local file, subject = name:match('^([%w_]+)|(.*)$')
  require(file).attend(subject, timed)
end

-- The op that runs a stored chore.
function chores.fire(args)
  keys.timers():remove(args.name)
  attend(args.name, true)
end

function chores.put_off(name)
  left[#left + 1] = name
  keys.timers():add(name, clock.now + BACKSTOP)
end

-- Returns those that were put off: all of them, with `none`.
function chores.run(none)
  local stage = 1
  while stage <= LAST_STAGE do
    local name = waiting[stage][heads[stage]]
    if not name then
      stage = stage + 1
    else
      heads[stage] = heads[stage] + 1
      if none or (stage < LAST_STAGE and db.is_overfull()) then
        chores.put_off(name)
      else
        known[name], stage = nil, 1
        attend(name)
      end
    end
  end
  return left
end
