-- Putting a family of runs back, in slices. Its root carries the importer's token meanwhile, which
-- keeps the family out of sight. If the importer is not heard from, prune.lua removes what it wrote.

local chores = require('chores')
local clock = require('clock')
local db = require('db')
local indexes = require('indexes')
local keys = require('keys')
local maps = require('maps')
local prune = require('prune')
local quarantine = require('quarantine')
local rounds = require('rounds')
local runs = require('runs')
local start = require('start')

local imports = ...
local LEASE = 15000

local function renew(root)
  root.import_lapses = clock.now + LEASE
  chores.add_at(root.import_lapses, 'prune', root.id)
end

local function is_finished(args)
  return keys.run(args.importer.root):get(args.importer.token)
end

-- A step that is refused gives the whole import up.
local function step(write)
  return function(args)
    if is_finished(args) then return end
    local root = runs.get(args.importer.root)
    if not root or root.importer ~= args.importer.token then return db.refuse('abandoned') end
    renew(root)
    local refusal = write(args, root)
    if refusal then prune.remove(root) end
    return refusal
  end
end

local function put_run(id, args)
  local run = keys.run(id):put('run', args.run)
  run.id = id
  quarantine.vouch(run)
  start.share_spec(run, args.spec)
  return run
end

function imports.begin(args)
  local id, token = args.importer.root, args.importer.token
  local taken = runs.get(id)
  if taken and (taken.importer == token or is_finished(args)) then return end
  if taken and taken.importer and args.takes_over then prune.remove(taken) end
  if taken then return db.refuse(runs.visible(id) and 'exists' or 'busy', id) end
  if args.run.copy and keys.forgotten():score(id) then return db.refuse('deleted') end
  local root = put_run(id, args)
  root.importer = token
  renew(root)
  if args.context then keys.run(id):set('context', args.context) end
end

imports.add_child = step(function(args, root)
  local taken = runs.get(args.id)
  if taken then return taken.root ~= root.id and db.refuse('exists', args.id) or nil end
  local child = put_run(args.id, args)
  if child.item then maps.enlist(root, child) end
  keys.children(args.run.parent):push(args.id)
end)

imports.add_items = step(function(args)
  local list = keys[args.key](args.id)
  if list:length() ~= args.at then return end
  for _, item in ipairs(args.items) do list:push(item) end
  db.spend(#args.items / 10)
end)

imports.add_round = step(function(args)
  if keys.rounds(args.id):length() ~= args.at then return end
  if rounds.get(args.round) then return db.refuse('round_exists', args.round) end
  keys.round(args.round):set('round', args.doc)
  keys.rounds(args.id):push(args.round)
end)

imports.add_fields = step(function(args)
  local hash = keys[args.key](args.subject)
  for i, field in ipairs(args.fields) do hash:set(field, args.values[i]) end
  db.spend(#args.fields / 5)
end)

imports.give_up = step(function(_, root)
  prune.remove(root)
end)

-- The root comes last, and with it the whole family comes into sight.
imports.show = step(function(args, root)
  local run = runs.get(args.id)
  indexes.enter(run, args.ended_at)
  if not runs.has_ended(run) then chores.add_at(root.import_lapses, 'imports', run.id) end
  if run ~= root then return end
  root.importer, root.import_lapses = nil, nil
  chores.clear('prune', root.id)
  keys.run(root.id):set(args.importer.token, 1)
end)

-- Bring a live run to life. The importer asks for this; the timer is for when it has gone.
function imports.attend(id)
  local run = runs.get(id)
  if run and runs.root(run).importer then return chores.add_at(clock.now + LEASE, 'imports', id) end
  chores.clear('imports', id)
  chores.add('resume', id)
end

function imports.revive(args)
  imports.attend(args.id)
end
