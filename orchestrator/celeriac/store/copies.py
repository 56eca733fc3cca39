"""What Redis knows of the copies in history. `lua/history.lua` is the other half."""

from typing import NamedTuple

from celeriac.store import keys, ops
from celeriac.store.link import Link
from celeriac.store.ops import Copying as Copying

_AT_ONCE = 1000


class Lag(NamedTuple):
    runs: int
    seconds: float
    """Since the oldest of them ended."""


class Copies:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def take(self, token: str, skip: int) -> Copying:
        return await self._link.call(ops.take_ended(token=token, skip=skip))

    async def confirm(self, token: str, ids: list[str], after: float) -> None:
        await self._link.call(ops.confirm_copies(token=token, ids=ids, after=after))

    async def rest(self, left: int, retain_in: float | None) -> None:
        await self._link.call(ops.rest_mover(left=left, retain_in=retain_in))

    async def prune(self, ids: list[str]) -> int:
        return (await self._link.change(ops.prune_recorded(ids=ids))).pruned

    async def some_forgotten(self) -> tuple[list[str], int]:
        """And the time."""
        return await self._link.names("ZRANGE", keys.forgotten(), 0, _AT_ONCE - 1), self._link.now

    async def clear_forgotten(self, ids: list[str], at: int) -> None:
        await self._link.call(ops.clear_forgotten(ids=ids, at=at))

    async def are_forgotten(self, ids: list[str]) -> set[str]:
        scores = await self._link.values([("ZSCORE", keys.forgotten(), run_id) for run_id in ids])
        return {run_id for run_id, score in zip(ids, scores, strict=True) if score}

    async def overruled(self) -> set[str]:
        """The roots for which Redis counts, and not history."""
        pages = [
            ("ZRANGE", key, at, at + _AT_ONCE - 1)
            for key in (keys.recorded(), keys.forgotten())
            for at in range(0, int(await self._link.value("ZCARD", key)), _AT_ONCE)
        ]
        return {found.decode() for found in await self._link.values(pages)}

    async def lag(self) -> Lag:
        [count], oldest = await self._link.snapshot(
            ("ZCARD", keys.ended()), ("ZRANGE", keys.ended(), 0, 0, "WITHSCORES")
        )
        return Lag(int(count), (self._link.now - float(oldest[1])) / 1000 if oldest else 0)
