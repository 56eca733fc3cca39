"""Pruning and deleting in both places. Redis notes each deletion first, so a crash cannot undo one."""

import asyncio

from celeriac.history.database import Database
from celeriac.store.listing import Filter, Listing
from celeriac.store.removal import Removal, not_alone
from celeriac.store.run_store import RunStore

_AT_ONCE = 200


class BothRemoval(Removal):
    in_history = True

    def __init__(self, store: RunStore, database: Database) -> None:
        super().__init__(store.link, store.runs, Listing(store.link, store.runs))
        self._copies, self._database = store.copies, database

    async def flush(self) -> None:
        """Delete from history what Redis has noted."""
        while (found := await self._copies.some_forgotten())[0]:
            ids, now = found
            await asyncio.to_thread(
                self._database.delete, ids, now + 1
            )  # It wins over a copy of that moment.
            await self._copies.clear_forgotten(ids, now)

    async def prune(self, age: float, wanted: Filter) -> int:
        return await super().prune(age, wanted) + await self.prune_history(age, wanted)

    async def prune_history(self, age: float, wanted: Filter, most: float = float("inf")) -> int:
        await self.flush()
        ended_by, pruned, kept = self._link.now - int(age * 1000), 0, 0
        while pruned < most and (
            ids := await asyncio.to_thread(self._database.roots, wanted, ended_by, kept, _AT_ONCE)
        ):
            pruned += await self._copies.prune(ids)
            await self.flush()
            kept += len(await asyncio.to_thread(self._database.known, ids))
        return pruned

    async def delete(self, run_id: str) -> None:
        root = (
            run_id
            if await self._runs.many([run_id])
            else await asyncio.to_thread(self._database.root_of, run_id)
        )
        if root and root != run_id:
            raise not_alone(run_id, root)
        await self._delete_here(run_id)
        await self.flush()

    async def delete_all(self, wanted: Filter) -> int:
        deleted = await super().delete_all(wanted)
        await self.flush()
        while ids := await asyncio.to_thread(self._database.roots, wanted, None, 0, _AT_ONCE):
            await asyncio.gather(*map(self._delete_here, ids))
            await self.flush()
            deleted += len(ids)
        return deleted
