-- What is in a run's log is not stored again. excerpts.py and packed_events.py give the forms.

local db = require('db')
local jobs = require('jobs')
local keys = require('keys')

local excerpts = ...
local SHORTEST, MOST_EVENTS = 200, 5000

-- For an answer, which is in the `message` that will have the place `at`.
function excerpts.point_to(answer, message, at)
  local from = #answer >= SHORTEST and message and message:find(answer, 1, true)
  return from and '\0' .. cjson.encode({at, from - 1, #answer, false}) or answer
end

function excerpts.read(run, pointer)
  local place = cjson.decode(pointer:sub(2))
  return keys.log(run.id):range(place[1], 1)[1]:sub(place[2] + 1, place[2] + place[3])
end

-- The round's calls are over, and their results are in the log. A decision may have changed a value.
function excerpts.replace(round, pointers)
  local data = keys.data(round.id)
  local inputs = data:doc('inputs')
  if inputs then data:remove('inputs') end
  for _, some in ipairs({pointers or {}, inputs or {}}) do
    for field, pointer in pairs(some) do
      if not (round.decided and jobs.at(round, field:match('%d+')).decisions) then data:set(field, pointer) end
      db.spend(0.05)
    end
  end
end

-- The pieces of the reply that will have the place `at`. Returns what its `reply` event must say of them.
function excerpts.pack_events(run, from, at)
  local list = keys.events(run.id)
  if list:length() - from > MOST_EVENTS then return end
  local found, said, last = list:range(from), nil, nil
  for i, stored in ipairs(found) do
    local kind = stored:match('^{"type":"(t%l+)"')
    if kind then
      local event = cjson.decode(stored)
      said, last = said or {message = at, from = from, at = event.at}, last or event.at
      found[i], last = (kind == 'text' and '' or 't') .. #event.text .. ',' .. event.at - last, event.at
    end
  end
  db.spend(#found / 5)
  list:rewrite(from, found)
  return said
end
