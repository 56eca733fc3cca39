"""A run's whole conversation."""

import json
from typing import Any

from celeriac.store.run_store import RunStore
from celeriac.turn.gather import gather


async def messages(store: RunStore, run_id: str) -> list[dict[str, Any]]:
    run = await store.runs.get(run_id)
    [newest] = await store.calls.rounds([run.round])
    log: list[dict[str, Any]] = list(map(json.loads, await store.runs.log(run_id)))
    # Results enter the log with the next turn. A run that stopped before it shows them as they will be.
    if newest.ungathered and not newest.open and len(log) == newest.reply_at + 1:
        [plan] = await store.calls.plans([run.round])
        results_only = bool(newest.memo and newest.memo.hold_inbox)
        found = await gather(
            store, run.round, run.turn, run.config.results_bytes, plan, results_only=results_only
        )
        log.append({"role": "user", "content": found.blocks})
    return log
