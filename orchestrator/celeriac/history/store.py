"""A `RunStore` that reaches both places. Opening a run brings it back, so there is one way to read one."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator

from celeriac.errors import Conflict, NotFound
from celeriac.history.database import Database
from celeriac.history.listing import BothListing
from celeriac.history.removal import BothRemoval
from celeriac.store.export_format import ExportedRun
from celeriac.store.run_store import RunStore
from celeriac.store.runs import Start
from celeriac_workers.celery.connections import Connections


class HistoryStore(RunStore):
    removal: BothRemoval

    def __init__(
        self, connections: Connections, database: Database, impatient: RunStore | None = None
    ) -> None:
        self.database = database
        super().__init__(connections, impatient)
        self.removal, self.listing = BothRemoval(self, database), BothListing(self, database)
        self.link.bring_back = self._bring_back

    def _make_patient(self) -> RunStore:
        return HistoryStore(self.connections, self.database, self)

    async def start(self, start: Start) -> None:
        if start.unchecked:
            with contextlib.suppress(NotFound):
                await self.runs.get(start.id)
        await super().start(dataclasses.replace(start, unchecked=False))

    async def import_family(self, family: list[ExportedRun]) -> None:
        await self.removal.flush()
        if known := await asyncio.to_thread(self.database.known, [run.run.id for run in family]):
            raise Conflict(f"A run {known[0]} exists already. Prune it first, or import into another app.")
        await super().import_family(family)

    async def _bring_back(self, run_id: str) -> bool:
        database = self.database
        root = await asyncio.to_thread(database.root_of, run_id)
        if not root or not (version := await asyncio.to_thread(database.version, root)):
            return False

        async def load() -> AsyncIterator[list[ExportedRun]]:
            position: int | None = 0
            while position is not None:
                some, position = await asyncio.to_thread(database.lines, root, position)
                yield some

        async def is_current() -> bool:
            return await asyncio.to_thread(database.version, root) == version

        return await self.imports.bring_back(root, load, is_current)
