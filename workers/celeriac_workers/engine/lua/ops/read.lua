-- Read commands as one snapshot, of the state before this batch. It stops early once the step is
-- full, but not within the first `together` commands.

local clock = require('clock')
local db = require('db')
local keys = require('keys')

local read = ...

function read.commands(args)
  local counts, found = {}, {}
  for i, command in ipairs(args.commands) do
    if i > args.together and db.is_full() then break end
    local reply = redis.call(command[1], (args.prefix or db.prefix) .. command[2], unpack(command, 3))
    if type(reply) ~= 'table' then reply = {reply} end
    for _, item in ipairs(reply) do
      local text = item and item .. '' or ''
      db.spend(0.1, #text)
      found[#found + 1] = args.cut and text:sub(1, args.cut) or text
    end
    db.spend(0.1)
    counts[i] = #reply
  end
  return {counts = db.listed(counts), now = clock.now}, {found = found}
end

-- Some of the keys under the prefix, without it.
function read.keys(args)
  local prefix = args.prefix or db.prefix
  local cursor, found = unpack(redis.call('SCAN', args.cursor, 'MATCH', prefix .. '*', 'COUNT', 1000))
  for i, key in ipairs(found) do found[i] = key:sub(#prefix + 1) end
  db.spend(250)
  return {cursor = cursor, keys = db.listed(found)}
end

function read.replication(args)
  if args.write then keys.meta():set('confirmed', clock.microseconds) end
  local info = redis.pcall('INFO', 'replication')
  return {}, {info = type(info) == 'string' and info or ''}
end

function read.ping()
end
