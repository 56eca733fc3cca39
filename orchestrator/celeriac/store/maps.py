"""Giving a map its items, and reading them. `lua/maps.lua` is the other half."""

from celeriac.errors import Conflict, RunCancelled
from celeriac.store import keys, ops
from celeriac.store.link import Link
from celeriac.store.ops import Item as Item
from celeriac.store.runs import Runs
from celeriac.store.schema import RunDoc
from celeriac_workers.engine.op import MOST_BLOBS, Refused

PROMPTS_AT_ONCE = MOST_BLOBS
_AT_ONCE = 1000


def other_items(run_id: str) -> Conflict:
    return Conflict(
        f"The map {run_id} was given other items. Give the same ones in the same order, or choose another id."
    )


class Maps:
    def __init__(self, link: Link, runs: Runs) -> None:
        self._link, self._runs = link, runs

    async def add(
        self, run_id: str, at: int, prompts: list[bytes], before: str, after: str, last: bool
    ) -> None:
        try:
            await self._link.change(
                ops.add_items(id=run_id, at=at, prompts=prompts, before=before, after=after, last=last)
            )
        except Refused as refusal:
            if refusal.why == "cancelled":
                raise RunCancelled(run_id, "It was cancelled before it had all its items.") from None
            raise other_items(run_id) from None

    async def read(self, run_id: str, indexes: list[int]) -> list[tuple[Item, bytes]]:
        """The first few of these, each with its answer."""
        found = await self._link.call(ops.read_items(id=run_id, indexes=indexes))
        return list(zip(found.items, found.answers, strict=True))

    async def open_items(self, run_id: str, most: int | None = None) -> list[str]:
        key = keys.open_items(run_id)
        end = most or int(await self._link.value("ZCARD", key))
        pages = [("ZRANGE", key, at, min(at + _AT_ONCE, end) - 1) for at in range(0, end, _AT_ONCE)]
        return list(dict.fromkeys(found.decode() for found in await self._link.values(pages)))

    async def failed_items(self, run_id: str, most: int) -> list[RunDoc]:
        return await self._runs.many(await self._link.names("ZRANGE", keys.failed_items(run_id), 0, most - 1))
