"""The shop, with the safeguard named in MUTANT taken out of the script."""

import hashlib
import os

from celeriac.store.run_store import SCRIPT
from support.shop import app as app

CHANGES = {
    "fencing": [
        (
            "job.token == args.token and job or nil",
            "(job.token == args.token or args.verdict) and job or nil",
        ),
        ("local job = holders.release(args)\n", "local job = holders.release(args) or jobs.claimed(args)\n"),
    ],
    "rescuer": [("local overdue = sweep(args)", "local overdue = nil")],
}
for old, new in CHANGES[os.environ["MUTANT"]]:
    for kind, source in SCRIPT.sources.items():
        assert old in source
        SCRIPT.sources[kind] = source.replace(old, new)
        SCRIPT.digests[kind] = hashlib.sha1(SCRIPT.sources[kind].encode()).hexdigest()
