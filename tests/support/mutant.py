"""The app in the module MUTATED, with the safeguard named in MUTANT taken out."""

import importlib
import os

from celeriac.store.script import SCRIPT
from celeriac_workers.celery.backend import RoundBackend

LUA = {
    "fencing": [
        ("settle", "claims.release(args.token)", "claims.release(args.token) or jobs.get(args.job or '')"),
    ],
    "rescuer": [("rescue", "local overdue = sweep(args, state)", "local overdue = clock.tick() and nil")],
    # As in release 0.1, a limit does not count the jobs that it lets in beside a turn's claim.
    "saved_limits": [
        (
            "limits",
            "  limits.take(job)\n",
            "  limits.take(job)\n  db.let_in = job\n  if db.has_turn then limits.give_back(job) end\n",
        ),
        (
            "turn",
            "  grant.calls,",
            "  local batch = require('db')\n  batch.has_turn = true\n"
            "  if (batch.let_in or {}).admitted then require('limits').give_back(batch.let_in) end\n"
            "  grant.calls,",
        ),
    ],
}
name = os.environ["MUTANT"]
files = dict(SCRIPT.files)
for file, old, new in LUA.get(name, ()):
    assert old in files[file]
    files[file] = files[file].replace(old, new)
SCRIPT.assemble(files)

if name == "fencing":  # A verdict names its job, so that it lands with no claim behind it.
    from celeriac_workers.engine.claims import Claimant

    settle = Claimant.settle

    class Unfenced:
        def __init__(self, verdict, job):
            self.verdict, self.job = verdict, job

        def op(self, token):
            if op := self.verdict.op(token):
                op.request = op.request.replace(b'{"token"', b'{"job":"%b","token"' % self.job.encode())
            return op

    Claimant.settle = lambda self, claim, verdict, then=None: settle(
        self, claim, Unfenced(verdict, claim.job), then
    )
if name == "chord_hook":
    del RoundBackend.on_chord_part_return
if name == "apply_chord":
    RoundBackend.apply_chord = lambda *args, **options: None

app = importlib.import_module(os.environ["MUTATED"]).app
