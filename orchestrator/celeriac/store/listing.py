"""Finding runs: those that need a person first, then the newest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from celeriac.store import keys
from celeriac.store.link import Link
from celeriac.store.records import Status
from celeriac.store.runs import Runs
from celeriac.store.schema import RunDoc, tags_of

NEEDS_PERSON = 4e15
"""Added to a run's score. As in `indexes.lua`."""
_AT_ONCE = 1000


@dataclass(frozen=True)
class Filter:
    agent: str | None = None
    status: Status | None = None
    needs_person: bool = False
    id_prefix: str | None = None
    tenant: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    since: float = 0
    """Started then or later, in seconds since 1970."""

    @property
    def tags(self) -> list[str]:
        return tags_of(self.tenant, self.labels)


class Listing:
    def __init__(self, link: Link, runs: Runs) -> None:
        self._link, self._runs = link, runs

    async def page(
        self, wanted: Filter, offset: int, limit: int, counted: bool = True
    ) -> tuple[list[RunDoc], int]:
        """And how many there are in all. Not `counted`, that may be too few."""
        index, *others = _indexes(wanted)
        if others or wanted.id_prefix or wanted.since:
            ids = await self.ids(wanted, math.inf if counted else offset + limit)
            return await self._runs.many(ids[offset : offset + limit]), len(ids)
        total = int(
            await self._link.value("ZCOUNT", index, _bound(NEEDS_PERSON * wanted.needs_person), "+inf")
        )
        end = min(offset + limit, total)
        pages = [("ZREVRANGE", index, at, min(at + _AT_ONCE, end) - 1) for at in range(offset, end, _AT_ONCE)]
        return await self._runs.many([found.decode() for found in await self._link.values(pages)]), total

    async def ids(self, wanted: Filter, enough: float = math.inf) -> list[str]:
        """Walks the smallest index that applies, and looks each run up in the others."""
        indexes, since = _indexes(wanted), wanted.since * 1e6
        if wanted.id_prefix:
            ranked = await self._in_all(await self._with_prefix(wanted.id_prefix), indexes)
            lowest = NEEDS_PERSON * wanted.needs_person
            return [
                i
                for score, i in sorted(ranked, reverse=True)
                if score >= lowest and score % NEEDS_PERSON >= since
            ]
        sizes = await self._link.values([("ZCARD", index) for index in indexes])
        smallest, *others = (index for _, index in sorted(zip(map(int, sizes), indexes, strict=True)))
        found: dict[str, None] = {}
        for band in (NEEDS_PERSON,) if wanted.needs_person else (NEEDS_PERSON, 0):
            # By score and not by rank, so that runs which come and go meanwhile shift nothing.
            highest, page = _bound(band + NEEDS_PERSON - 1), [""] * 2 * _AT_ONCE
            while len(page) == 2 * _AT_ONCE and len(found) < enough:
                span = (highest, _bound(band + since), "BYSCORE", "REV", "LIMIT", 0, _AT_ONCE, "WITHSCORES")
                page = await self._link.names("ZRANGE", smallest, *span)
                found |= dict.fromkeys(run_id for _, run_id in await self._in_all(page[::2], others))
                highest = _bound(min(float(page[-1]), float(highest) - 1)) if page else highest
        return list(found)

    async def ids_from(self, prefix: str, limit: int) -> list[str]:
        found = await self._link.names("ZRANGE", keys.ids(), f"[{prefix}", "+", "BYLEX", "LIMIT", 0, limit)
        return [run_id for run_id in found if run_id.startswith(prefix)]

    async def _in_all(self, ids: list[str], indexes: list[str]) -> list[tuple[float, str]]:
        ranked = [(0.0, run_id) for run_id in ids]
        for index in indexes:
            scores = await self._link.values(
                [("ZMSCORE", index, *ids[at : at + _AT_ONCE]) for at in range(0, len(ids), _AT_ONCE)]
            )
            ranked = [(float(score), run_id) for run_id, score in zip(ids, scores, strict=True) if score]
            ids = [run_id for _, run_id in ranked]
        return ranked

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


def _indexes(wanted: Filter) -> list[str]:
    by_kind = [f"{wanted.agent or '*'}:{wanted.status or '*'}"] * bool(
        wanted.agent or wanted.status or not wanted.tags
    )
    return [keys.index(name) for name in (*by_kind, *wanted.tags)]


def _bound(score: float) -> str:
    return str(int(score))  # As text, since Lua's JSON keeps only 14 digits.
