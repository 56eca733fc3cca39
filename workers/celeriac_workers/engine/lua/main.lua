-- Runs a batch of ops. Each op is one guarded change of state that is harmless to repeat.
--
-- Nothing is written while ops run: lib/db.lua gathers their changes, and stores them once all has
-- gone well. So a batch is tried as one transaction and, if that fails, again as one per op.
--
-- KEYS     the app's `meta` key, which tells a cluster where to run this, and one that never exists
-- ARGV     a JSON list of [op, arguments, blob names], then the blobs
-- reply    a JSON object of `answers`, `due` and `chores`, then the answers' blobs. A batch that
--          fills the step is answered only in part, and the caller sends the rest again.

local sources = ...
local modules, require

-- Each file fills in the table that it is given as `...`. It is loaded when that table is first used,
-- so a feature costs nothing until then.
local names_of = {}
local unloaded = {__index = function(module, wanted)
  sources[names_of[module]](require, setmetatable(module, nil))
  return module[wanted]
end}

function require(name)
  local module = modules[name]
  if not module then
    module = setmetatable({}, unloaded)
    modules[name], names_of[module] = module, name
  end
  return module
end

-- Redis has no debug library, but `error` can name the line of each caller.
local function with_lines(problem)
  local lines = {type(problem) == 'table' and problem.err or tostring(problem)}
  for level = 3, 12 do
    local _, place = pcall(error, '', level)
    lines[#lines + 1] = place:match('^user_script:%d+')
  end
  return table.concat(lines, '\n')
end

-- Blob names come in pairs of name and count; a count of -1 is one blob, and not a list.
local function read_requests()
  local requests, at = cjson.decode(ARGV[1]), 2
  for _, request in ipairs(requests) do
    local args, names = request[2], request[3]
    for i = 1, names and #names or 0, 2 do
      local count = names[i + 1]
      args[names[i]] = count < 0 and ARGV[at] or {unpack(ARGV, at, at + count - 1)}
      at = at + math.abs(count)
    end
  end
  return requests
end

-- An op returns a value and a table of blobs, or what `db.refuse` gives.
local function answer_for(blobs, value, named)
  if type(value) == 'table' and value.refused then return {value.refused, value.detail} end
  if not named then return {'', value} end
  return {'', value, require('db').lay_out(named, blobs)}
end

local function extend(list, more)
  for i = 1, #more do list[#list + 1] = more[i] end
end

local answers, due, chores, reply = {}, {}, {}, {''}
local spent = 0

-- With `alone`, the op's chores are left to later steps, so one that fails cannot fail the op.
local function transact(first, last, requests, alone)
  modules = {}
  local db, given, blobs = require('db'), {}, {}
  local left, made_due, commit
  db.spend(spent)
  local ok, problem = xpcall(function()
    for i = first, last do
      if i > first and db.is_full() then break end
      local file, name = requests[i][1]:match('^([%w_]+)%.([%w_]+)$')
      given[#given + 1] = answer_for(blobs, require(file)[name](requests[i][2]))
    end
    left = modules.chores and require('chores').run(alone) or {}
    made_due = modules.due and require('due').describe(require('due').jobs()) or {}
    commit = db.prepare()
  end, with_lines)
  if not ok then return problem end
  commit()
  spent = db.spent()
  extend(answers, given)
  extend(reply, blobs)
  extend(due, made_due)
  extend(chores, left)
end

local requests = read_requests()
if transact(1, #requests, requests) then
  requests = read_requests()  -- The failed attempt may have changed their arguments.
  for i = 1, #requests do
    local problem = transact(i, i, requests, true)
    if problem then answers[i] = {'error', problem} end
    if require('db').is_full() then break end
  end
end
reply[1] = cjson.encode({answers = answers, due = due[1] and due, chores = chores[1] and chores})
return reply
