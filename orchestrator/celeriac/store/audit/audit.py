"""Running the audit. It is safe beside a busy fleet: see `mend.lua`."""

import asyncio
from typing import NamedTuple

from celeriac.store.audit.differences import Difference, find
from celeriac.store.audit.stored import Stored, read_all, read_hashes
from celeriac.store.link import Link
from celeriac_workers.engine import keys, ops

_MOST_PASSES = 5


class Report(NamedTuple):
    runs: int
    mended: list[str]
    left: list[str]
    """What differs."""


class Audit:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def run(self, mend: bool = False) -> Report:
        """One repair can bring the next to light, so mending goes on until nothing more can be done."""
        mended: list[str] = []
        for passes_left in reversed(range(_MOST_PASSES if mend else 1)):
            stored = await read_all(self._link)
            suspects = await asyncio.to_thread(list, find(stored, set(self._link.client.script.keys)))
            mending = bool(passes_left)
            are_real = await asyncio.gather(
                *(self._confirm(stored, suspect, mending) for suspect in suspects)
            )
            await self._link.client.finish_chores()
            await self._link.connections.broker.flush()
            real = [suspect for suspect, is_real in zip(suspects, are_real, strict=True) if is_real]
            repairs = [found.text for found in real if mending and (found.writes or found.chore)]
            if not repairs:
                break
            mended += repairs
        return Report(len(stored.runs), mended, [found.text for found in real])

    async def _confirm(self, stored: Stored, suspect: Difference, mend: bool) -> bool:
        if suspect.whole_round:
            name = (keys.round.name, suspect.whole_round)
            if (await read_hashes(self._link, [name]))[name] != stored.hashes[name]:
                return False
        writes, chore = (list(suspect.writes), suspect.chore) if mend else ([], None)
        return await self._link.call(ops.mend(seen=suspect.seen, writes=writes, chore=chore))
