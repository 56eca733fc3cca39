-- When Redis is the broker too, messages ride in the same calls as the state, and like the state
-- they get through when Redis is full.

local db = require('db')

local broker = ...

function broker.push(args)
  db.spend(#args.messages / 5)
  db.afterwards('LPUSH', args.queue, unpack(args.messages))
end

function broker.depth(args)
  return {depth = redis.call('LLEN', args.queue)}
end

function broker.broadcast(args)
  db.afterwards('PUBLISH', args.channel, args.message)
end
