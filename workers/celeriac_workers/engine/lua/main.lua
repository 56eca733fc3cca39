-- ARGV: the prefix, then for each op its name, its JSON arguments, a count and that many blobs.
-- Reply: the nudges, then for each op its JSON answer followed by its blobs.

local reply, at = {''}, 2
while at <= #ARGV do
  local name, count, given = ARGV[at], tonumber(ARGV[at + 2]), {}
  for i = 1, count do given[i] = ARGV[at + 2 + i] end
  blobs = {''}
  local ok, answer = pcall(ops[name], cjson.decode(ARGV[at + 1]), given)
  if not ok then
    answer = refuse('error', name .. ': ' .. (type(answer) == 'table' and answer.err or answer))
  end
  blobs[1] = cjson.encode(answer or {})
  reply[#reply + 1] = blobs
  at = at + 3 + count
end

-- Redis undoes nothing, so the documents must follow the batch's other writes whatever happens.
local ok, problem = pcall(function()
  limits.flush()
  rounds.flush()
  hooks.flush()
end)
write_documents()
if not ok then error(problem) end
if #nudges > 0 then reply[1] = cjson.encode(nudges) end
return reply
