-- Cancelling a run: its calls in slices, each sub-agent before its call, and the run itself last
-- (see status.lua). So once a run shows as cancelled, all below it has stopped.

local jobs = require('jobs')
local maps = require('maps')
local rounds = require('rounds')
local runs = require('runs')
local status = require('status')
local tenants = require('tenants')

local cancel = ...

function cancel.run(run, reason)
  if runs.has_ended(run) then return end
  run.cancelling, run.reopens = run.cancelling or reason, nil
  status.touch(run)
  if run.items then return maps.steer(run) end
  local round = runs.round(run)
  if not round then return end
  round.winds_down = nil
  tenants.count_cut_turn(run, rounds.body(round))
  rounds.cancel(round, 'The run was cancelled.')
  jobs.move(rounds.body(round), 'idle')
end

cancel.request = runs.request(function(run, args)
  cancel.run(run, 'It was cancelled' .. (args.by and ' by ' .. args.by or '') .. '.')
end)
