"""Pruning and deleting. `lua/prune.lua` is the other half."""

import asyncio
import itertools

from celeriac.errors import InvalidInput
from celeriac.store import ops
from celeriac.store.link import Link
from celeriac.store.listing import Filter, Listing
from celeriac.store.runs import Runs
from celeriac_workers.engine.op import Refused

_AT_ONCE = 100


def not_alone(run_id: str, root: str) -> InvalidInput:
    return InvalidInput(f"Run {run_id} is a sub-agent's. Delete the run {root}.")


class Removal:
    in_history = False

    def __init__(self, link: Link, runs: Runs, listing: Listing) -> None:
        self._link, self._runs, self._listing = link, runs, listing

    async def prune(self, age: float, wanted: Filter) -> int:
        status = wanted.status
        if status is not None and not status.has_ended:
            raise InvalidInput(f"Runs that are {status} are live, and are never pruned. Cancel them first.")
        pruned = kept = 0
        if wanted.tags:
            for ids in await self._slices(wanted):
                pruned += (await self._link.change(ops.prune_among(ids=ids, age=age, status=status))).pruned
            return pruned
        while (batch := await self._link.change(ops.prune(age=age, status=status, skip=kept))).seen:
            pruned, kept = pruned + batch.pruned, kept + batch.kept
        return pruned

    async def delete(self, run_id: str) -> None:
        await self._delete_here(run_id)

    async def _delete_here(self, run_id: str) -> None:
        try:
            for attempt in itertools.count():  # One step stops it, and a later one finds it stopped.
                if not (await self._link.change(ops.delete(id=run_id, in_history=self.in_history))).seen:
                    return
                await asyncio.sleep(0.05 * (attempt > 1))
        except Refused as refusal:
            raise not_alone(run_id, refusal.detail) from None

    async def delete_all(self, wanted: Filter) -> int:
        deleted = 0
        for ids in await self._slices(wanted):
            roots = [run.id for run in await self._runs.many(ids) if not run.parent]
            await asyncio.gather(*map(self._delete_here, roots))
            deleted += len(roots)
        return deleted

    async def _slices(self, wanted: Filter) -> list[list[str]]:
        ids = await self._listing.ids(wanted)
        return [ids[at : at + _AT_ONCE] for at in range(0, len(ids), _AT_ONCE)]
