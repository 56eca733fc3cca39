-- The first op on each new connection: check the format, and notice a restart or a failover.

local FORMAT = 1
local RECONNECT_GRACE = {restart = 2000, failover = 10000}

function ops.arrive(args)
  local server = read('meta', 'server')
  if server and server.format > FORMAT then return refuse('format', tostring(server.format)) end
  if not server then
    server = adopt('meta', 'server', {format = FORMAT})
  elseif args.changed or (args.id and server.id and args.id ~= server.id) then
    for _, id in ipairs(call('HKEYS', prefix .. 'holders')) do
      save(holders.get(id)).doubted = now + RECONNECT_GRACE[args.promoted and 'failover' or 'restart']
    end
    save(read('meta', 'rescuer') or adopt('meta', 'rescuer', {})).swept = now
    if not args.promoted and not (args.durable and server.durable) then hooks.rolled_back() end
  elseif not args.id or (server.id == args.id and server.durable == args.durable) then
    return
  end
  save(server).id, server.durable = args.id, args.durable
end
