-- Calling an agent's `notify=` signature is a job as well, so it survives a crash.

local jobs = require('jobs')
local rounds = require('rounds')

local notify = ...

function notify.send(run, status)
  run.notices = (run.notices or 0) + 1
  local id, newest = run.round .. 'n' .. run.notices, rounds.get(run.round) or {}
  local round = rounds.create(id, {scope = run.id, root = newest.root or id .. '-0', parent = newest.parent})
  local member = {
    index = 0, kind = 'notice', name = 'celeriac.notify', queue = run.config.queue, safe = true, retries = 1e9,
  }
  jobs.release(rounds.add(round, member, cjson.encode({signature = run.config.notify, status = status})))
end
