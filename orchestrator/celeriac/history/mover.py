"""The job that copies ended runs. The rescuer sends it when there is work, and only one at a time."""

import time
from collections.abc import Iterator
from typing import Any

from celeriac.errors import CeleriacError, ConfigError, Conflict, HistoryUnavailable
from celeriac.history.database import Rejected
from celeriac.history.settings import History
from celeriac.history.store import HistoryStore
from celeriac.store.export_format import ExportedRun
from celeriac.store.listing import Filter
from celeriac.store.schema import new_id
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.verdicts import Again, Returned, Verdict
from celeriac_workers.loops import engine_loop
from celeriac_workers.telemetry import log_once

_SHIFT = 5  # Seconds, so that it holds up no worker that is told to stop.
_PRUNED_AT_ONCE = 5000


def move(store: HistoryStore, history: History, claim: Claim[Any]) -> Verdict:
    wait, left, ends, retain_in = engine_loop.wait, 0, time.monotonic() + _SHIFT, None
    try:
        wait(store.removal.flush())
        if claim.grant.input and history.retention:
            pruned = wait(store.removal.prune_history(history.retention, Filter(), _PRUNED_AT_ONCE))
            retain_in = 0 if pruned >= _PRUNED_AT_ONCE else min(history.retention / 10, 60)
        while not claim.stopped:
            found = wait(store.copies.take(token := new_id(), left))
            if not (found.taken or found.passed):
                break
            copied = _copy(store, dict(found.taken), found.now) if found.taken else []
            wait(store.copies.confirm(token, copied, history.after))
            left += found.passed + len(found.taken) - len(copied)
            if time.monotonic() > ends and copied:
                return Again(0, "there is more to copy", counts=False)
    except (HistoryUnavailable, ConfigError) as error:
        log_once(f"Ended runs wait in Redis. {error}")
        return Again(min(2 ** min(claim.grant.failures, 5) / 4, 8), "the database is away")
    wait(store.copies.rest(left, retain_in))
    return Returned(b"null")


def _copy(store: HistoryStore, ended: dict[str, int], version: int) -> list[str]:
    """A family that is damaged, or changes meanwhile, keeps no other back."""
    try:
        return store.database.write(ended, version, _exported(store, list(ended)))
    except Exception as error:
        if isinstance(error, HistoryUnavailable | ConfigError) and not isinstance(error, Rejected):
            raise
        if len(ended) > 1:
            return [copied for root, at in ended.items() for copied in _copy(store, {root: at}, version)]
        if not isinstance(error, Conflict):
            cause = error if isinstance(error, CeleriacError) else type(error).__name__
            log_once(f"Run {min(ended)} stays in Redis, since it cannot be copied: {cause}")
        return []


def _exported(store: HistoryStore, roots: list[str]) -> Iterator[list[ExportedRun]]:
    families = store.exports.families(roots)

    async def next_few() -> list[ExportedRun]:
        return await anext(families, [])

    while some := engine_loop.wait(next_few()):
        if not all(run.run.status.has_ended for run in some):
            raise Conflict("It has gone on.")
        yield some
