"""The handle on a map: a run whose answer is a list, and which can give the answers one by one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, overload

from celeriac.errors import RunCancelled, RunFailed, RunPaused, RunStopped
from celeriac.runs import waiting
from celeriac.runs.run import Run
from celeriac.store.maps import Item
from celeriac.store.records import Status
from celeriac_workers.loops import engine_loop

Output = TypeVar("Output", covariant=True)
_AT_ONCE = 400
_ENDINGS = (RunFailed, RunCancelled)
_Read = list[tuple[int, Item, bytes]]


@dataclass(frozen=True)
class Answer(Generic[Output]):
    index: int
    value: Output | None
    error: RunStopped | None
    run_id: str | None
    """None if the map was cancelled before this item began."""


class Map(Run[list[Output]]):
    """Made by `agent.map(...)`. Its `children()` are the items, and `info().items` has its figures."""

    @overload
    def result(self, timeout: float | None = None) -> list[Output]: ...
    @overload
    def result(self, timeout: float | None = None, *, return_exceptions: Literal[False]) -> list[Output]: ...
    @overload
    def result(
        self, timeout: float | None = None, *, return_exceptions: bool
    ) -> list[Output | RunStopped]: ...
    def result(self, timeout: float | None = None, *, return_exceptions: bool = False) -> list[Any]:
        """Wait for all items, and give their answers in order. With `return_exceptions`, an item that
        failed has its error in their place."""
        with contextlib.suppress(*_ENDINGS * return_exceptions), waiting.from_any_code() as holds_slot:
            engine_loop.wait(waiting.answer(self._store, self.id, self._same, timeout, holds_slot))
        return [_value(answer, return_exceptions) for answer in self.answers()]

    @overload
    async def aresult(self, timeout: float | None = None) -> list[Output]: ...
    @overload
    async def aresult(
        self, timeout: float | None = None, *, return_exceptions: Literal[False]
    ) -> list[Output]: ...
    @overload
    async def aresult(
        self, timeout: float | None = None, *, return_exceptions: bool
    ) -> list[Output | RunStopped]: ...
    async def aresult(self, timeout: float | None = None, *, return_exceptions: bool = False) -> list[Any]:
        with contextlib.suppress(*_ENDINGS * return_exceptions), waiting.from_any_code() as holds_slot:
            await engine_loop.wait_async(
                waiting.answer(self._store, self.id, self._same, timeout, holds_slot)
            )
        return [_value(answer, return_exceptions) async for answer in self.aanswers()]

    def answers(self, *, ordered: bool = True) -> Iterator[Answer[Output]]:
        """Each item once, as soon as it can be given: in order, or as they end. Raises `RunPaused`."""
        reader = _Reader(self, ordered)
        while True:
            with waiting.from_any_code() as holds_slot:
                some = engine_loop.wait(reader.next(holds_slot))
            if not some:
                return
            yield from (self._answer(*read) for read in some)

    async def aanswers(self, *, ordered: bool = True) -> AsyncIterator[Answer[Output]]:
        reader = _Reader(self, ordered)
        while True:
            with waiting.from_any_code() as holds_slot:
                some = await engine_loop.wait_async(reader.next(holds_slot))
            if not some:
                return
            for read in some:
                yield self._answer(*read)

    def _answer(self, index: int, item: Item, answer: bytes) -> Answer[Output]:
        if item.status == Status.DONE:
            value: Any = self._load(answer)
            return Answer(index, value, None, item.id)
        kind = RunFailed if item.status == Status.FAILED else RunCancelled
        error = kind(item.id or self.id, item.reason or "Its map was cancelled before it began.")
        return Answer(index, None, error, item.id)


def _value(answer: Answer[Output], return_exceptions: bool) -> Output | RunStopped | None:
    if answer.error and not return_exceptions:
        raise answer.error
    return answer.error or answer.value


class _Reader:
    """Follows the map's events, to hear of items that end."""

    def __init__(self, run: Map[Any], ordered: bool) -> None:
        self._store, self._id, self._same, self._ordered = run._store.patient, run.id, run._same, ordered
        self._cursor = waiting.Cursor(run.id, 0)
        self._given = bytearray()
        self._heard: list[int] = []
        self._first = 0
        """All before it have been given."""

    async def next(self, holds_slot: bool) -> _Read:
        """Empty once all have been given."""
        store = self._store
        while True:
            if self._ordered:
                self._cursor.after = await store.runs.count_events(self._id)
            self._same.check(run := await store.runs.get(self._id))
            assert run.items
            self._given.extend(bytes(run.items.total - len(self._given)))
            if not (self._ordered or self._heard):
                events = await self._cursor.read(store)
                self._heard = [e.index for e in events if e.type == "item_ended"]
                if events:
                    continue
            if self._heard:
                found = await self._read(self._heard[:_AT_ONCE])
                del self._heard[: len(found)]
                some = self._give([one for one in found if one[1].status.has_ended])
            else:
                some = (
                    await self._in_order(run.status.has_ended)
                    if self._ordered or run.status.has_ended
                    else []
                )
                if not some and run.status == Status.PAUSED:
                    raise RunPaused(self._id, run.reason or "")
                if not some and run.status.has_ended:
                    return []
                if not some:
                    peek = waiting.Cursor(self._id, self._cursor.after)
                    await waiting.next_events(store, peek, self._same, True, holds_slot)
                    await asyncio.sleep(0.02)  # More may end meanwhile, and are then read together.
            if some:
                return some

    async def _in_order(self, is_over: bool) -> _Read:
        if (first := self._given.find(0, self._first)) < 0:
            return []
        self._first = first
        found = await self._read(list(range(first, min(first + _AT_ONCE, len(self._given)))))
        is_open = [not (item.status.has_ended or is_over) for _, item, _ in found]
        return self._give(found[: is_open.index(True)] if any(is_open) else found)

    async def _read(self, indexes: list[int]) -> _Read:
        found = await self._store.maps.read(self._id, indexes)
        return [(index, item, answer) for index, (item, answer) in zip(indexes, found, strict=False)]

    def _give(self, found: _Read) -> _Read:
        new = list({one[0]: one for one in found if not self._given[one[0]]}.values())
        for index, _, _ in new:
            self._given[index] = 1
        return new
