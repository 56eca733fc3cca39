-- The first op on each new connection: check the format, and notice a restart or a failover.

local claims = require('claims')
local clock = require('clock')
local db = require('db')
local hooks = require('hooks')
local keys = require('keys')

local arrive = ...
local RECONNECT_GRACE = {restart = 2000, failover = 10000}

function arrive.check(args)
  local server = keys.meta():doc('server') or keys.meta():put('server', {format = args.format})
  if server.format > args.format then return db.refuse('format', tostring(server.format)) end
  local known = server.durable ~= nil
  if known and (args.changed or (args.run_id and server.run_id and args.run_id ~= server.run_id)) then
    -- Another node of a cluster has taken over from a replica's data, or has been handed the slot.
    local handed_over = args.promoted or (args.node and server.node and args.node ~= server.node)
    for _, id in ipairs(keys.claimants():fields()) do
      claims.claimant(id).absent_since = clock.now + RECONNECT_GRACE[handed_over and 'failover' or 'restart']
    end
    clock.tick()
    if not handed_over and not (args.durable and server.durable) then hooks.rolled_back() end
  elseif known and not args.run_id then
    return
  end
  server.run_id, server.node, server.durable = args.run_id, args.node, args.durable
end
