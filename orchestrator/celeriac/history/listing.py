"""Lists over both places. Where Redis has a run, its state there counts."""

import asyncio

from celeriac.history.database import Database
from celeriac.store.listing import Filter, Listing
from celeriac.store.run_store import RunStore
from celeriac.store.schema import RunDoc


class BothListing(Listing):
    def __init__(self, store: RunStore, database: Database) -> None:
        super().__init__(store.link, store.runs)
        self._copies, self._database = store.copies, database

    async def page(
        self, wanted: Filter, offset: int, limit: int, counted: bool = True
    ) -> tuple[list[RunDoc], int]:
        if wanted.needs_person or (wanted.status and not wanted.status.has_ended):
            return await super().page(wanted, offset, limit, counted)
        end = (offset + limit) * bool(limit)
        # Redis first: a run that leaves it meanwhile is in history by then.
        here, total = await super().page(wanted, 0, end, counted)
        there, more = await asyncio.gather(self._newest(wanted, end), self._count(wanted, counted))
        found = {run.id: run for run in (*here, *there)}.values()
        return sorted(found, key=lambda run: (run.asks, int(run.order), run.id), reverse=True)[
            offset:end
        ], total + more

    async def ids_from(self, prefix: str, limit: int) -> list[str]:
        here = await super().ids_from(prefix, limit)
        if prefix in here:
            return here
        exact = await asyncio.to_thread(self._database.known, [prefix])
        there = exact or [run.id for run in await self._newest(Filter(id_prefix=prefix), limit)]
        return sorted({*here, *there})[:limit]

    async def _newest(self, wanted: Filter, count: int) -> list[RunDoc]:
        asked = count
        while count:
            rows = await asyncio.to_thread(self._database.newest, wanted, asked)
            here = {run.id: run for run in await self._runs.many([row.id for row in rows])}
            gone = await self._copies.are_forgotten(list({row.root for row in rows}))
            ids = [row.id for row in rows if row.root not in gone]
            found = [here[one] for one in ids if one in here and wanted.status in (None, here[one].status)]
            found += await asyncio.to_thread(self._database.facts, [one for one in ids if one not in here])
            if len(found) >= count or len(rows) < asked:
                return found
            asked *= 2
        return []

    async def _count(self, wanted: Filter, counted: bool) -> int:
        if not counted:
            return 0
        return await asyncio.to_thread(self._database.count, wanted, list(await self._copies.overruled()))
