-- A job's bytes: its input, output, media and traceback. Output and media come in pieces, so that
-- no step has to move a large one whole. `pieces.py` cuts and joins them.

local jobs = require('jobs')
local keys = require('keys')

local values = ...

local function place(job, name)
  return keys.data(jobs.round(job).id), name .. ':' .. jobs.field(job)
end

function values.get(job, name)
  local data, field = place(job, name)
  return data:get(field)
end

function values.set(job, name, bytes, piece)
  local data, field = place(job, name)
  data:set((piece or 0) > 0 and field .. ':' .. piece or field, bytes)
end

-- Returns their size.
function values.set_pieces(job, name, pieces)
  local size = 0
  for number, piece in ipairs(pieces) do
    values.set(job, name, piece, number - 1)
    size = size + #piece
  end
  return size
end
