-- When Redis is the broker too, messages ride in the same calls as the state, and like the
-- state they get through when Redis is full.

function ops.push(args, messages)
  call_in_parts(args.back and 'RPUSH' or 'LPUSH', args.queue, messages)
end

function ops.depth(args)
  return {depth = call('LLEN', args.queue)}
end

function ops.broadcast(args, given)
  call('PUBLISH', args.channel, given[1])
end
