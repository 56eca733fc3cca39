"""Finding runs: those that need a person first, then the newest."""

from dataclasses import dataclass

from celeriac.store import keys
from celeriac.store.link import Link
from celeriac.store.records import Status
from celeriac.store.runs import Runs
from celeriac.store.schema import RunDoc

NEEDS_PERSON = 4e15
"""Added to a run's score. As in `indexes.lua`."""
_AT_ONCE = 1000


@dataclass(frozen=True)
class Filter:
    agent: str | None = None
    status: Status | None = None
    needs_person: bool = False
    id_prefix: str | None = None


class Listing:
    def __init__(self, link: Link, runs: Runs) -> None:
        self._link, self._runs = link, runs

    async def page(self, wanted: Filter, offset: int, limit: int) -> tuple[list[RunDoc], int]:
        """And how many there are in all."""
        index, lowest = (
            keys.index(f"{wanted.agent or '*'}:{wanted.status or '*'}"),
            NEEDS_PERSON * wanted.needs_person,
        )
        if wanted.id_prefix:
            ids = await self._with_prefix(wanted.id_prefix)
            scores = await self._link.values(
                [("ZMSCORE", index, *ids[at : at + _AT_ONCE]) for at in range(0, len(ids), _AT_ONCE)]
            )
            ranked = [(float(score), run_id) for run_id, score in zip(ids, scores, strict=True) if score]
            ids = [run_id for score, run_id in sorted(ranked, reverse=True) if score >= lowest]
            return await self._runs.many(ids[offset : offset + limit]), len(ids)
        total = int(await self._link.value("ZCOUNT", index, str(int(lowest)), "+inf"))
        end = min(offset + limit, total)
        pages = [("ZREVRANGE", index, at, min(at + _AT_ONCE, end) - 1) for at in range(offset, end, _AT_ONCE)]
        return await self._runs.many([found.decode() for found in await self._link.values(pages)]), total

    async def _with_prefix(self, prefix: str) -> list[str]:
        ids: list[str] = []
        while True:
            start = f"({ids[-1]}" if ids else f"[{prefix}"
            more = await self._link.names(
                "ZRANGE", keys.ids(), start, f"[{prefix}\U0010ffff", "BYLEX", "LIMIT", 0, _AT_ONCE
            )
            ids += more
            if len(more) < _AT_ONCE:
                return ids
