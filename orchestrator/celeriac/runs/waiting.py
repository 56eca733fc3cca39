"""Waiting for a run's answer or its next events."""

import asyncio
import contextlib
import math
from collections.abc import Iterator

from celeriac import events, inputs
from celeriac.errors import InvalidInput, NotFound, RedisUnavailable, RunCancelled, RunFailed, RunPaused
from celeriac.runs import reasons
from celeriac.store.records import RunInfo, Status
from celeriac.store.run_store import RunStore
from celeriac_workers import telemetry
from celeriac_workers.guests import slots

# A notice can be lost with its connection, so waiting never relies on one.
_LOOK_AGAIN, _LOOK_SOON, _LOOK_BELOW = 5.0, 2.0, 0.1
_ERRORS = {Status.FAILED: RunFailed, Status.CANCELLED: RunCancelled, Status.PAUSED: RunPaused}
_STARVED_AFTER, _REFUSED_FOR = 10_000, 30_000
_starved_at = -math.inf


@contextlib.contextmanager
def from_any_code() -> Iterator[bool]:
    """Around a wait, which may be a tool's. Yields whether that keeps a worker's slot meanwhile."""
    with slots.lent() as is_free:
        yield not is_free and telemetry.current_job.get()[1] != "-"


async def _refuse_if_starved(store: RunStore, run_id: str) -> None:
    """Celery's own pools cannot lend a slot. If waiting tools fill them all, nothing would ever move
    again."""
    global _starved_at
    run, _, since, now = await reasons.state(store.patient, run_id)
    if since and now - since > _STARVED_AFTER and reasons.FREE_SLOT in (run.reason or ""):
        _starved_at = now
    if since and now - _starved_at < _REFUSED_FOR:  # The next in line would only starve in turn.
        raise slots.no_slot("so do too many others to leave that run a slot")


class SameRun:
    """An id can be used again once its run is deleted. A reader must not pass on to that other run."""

    def __init__(self, known: RunInfo | None = None) -> None:
        self.known = known

    def check(self, run: RunInfo) -> None:
        known = self.known = self.known or run
        if (run.created, run.tenant, run.labels) != (known.created, known.tenant, known.labels):
            raise NotFound(
                f"Run {run.id} was deleted, and another has its id now. Get that one with app.run()."
            )


async def _next(notice: asyncio.Event, longest: float) -> None:
    timer = asyncio.get_running_loop().call_later(longest, notice.set)
    try:
        await notice.wait()
    finally:
        timer.cancel()
    notice.clear()


async def answer(
    store: RunStore, run_id: str, same: SameRun, timeout: float | None, holds_slot: bool = False
) -> bytes:
    inputs.expect(InvalidInput, timeout=(timeout, float | int | None))
    state = None
    with store.runs.notices(run_id, of_events=False) as notice, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await _next(notice, 0.02)  # The subscription has begun, so nothing is missed from here on.
            while (
                state := await store.patient.runs.state(run_id, with_answer=True)
            ).run.status.moves_by_itself:
                same.check(state.run)
                if holds_slot:
                    await _refuse_if_starved(store, run_id)
                await _next(notice, _LOOK_SOON if holds_slot else _LOOK_AGAIN)
    if (
        state is None or state.run.status.moves_by_itself
    ):  # However short the timeout, an ended run gives its answer.
        with contextlib.suppress(RedisUnavailable):
            state = await reasons.state(store, run_id, with_answer=True)
    if state:
        same.check(state.run)
    if state is None or state.run.status.moves_by_itself:
        why = f" {state.run.reason}" if state and state.run.reason else ""
        raise TimeoutError(f"Run {run_id} has no answer after {timeout} s. It goes on; ask again later.{why}")
    if state.run.status in _ERRORS:
        raise _ERRORS[state.run.status](run_id, state.run.reason or "")
    return state.answer


class Cursor:
    """A place in a run's events and, if wanted, in those of its sub-agents that are at work."""

    def __init__(self, run_id: str, after: int, sub_agents: bool = False) -> None:
        self.run_id, self.after, self.sub_agents = run_id, after, sub_agents
        self.below: dict[str, Cursor] = {}
        self._has_looked = not (after and sub_agents)

    async def read(self, store: RunStore) -> list[events.Event]:
        if not self._has_looked:  # Those that began before the place from which it goes on.
            calls = (await store.calls.whole_round((await store.runs.get(self.run_id)).round)).calls
            self.below = {j.id: Cursor(j.child, 0, True) for j in calls if j.child and j.why == "agent"}
            self._has_looked = True
        found = await self._read_below(store, list(self.below.values()))
        for event in await store.runs.events(self.run_id, self.after):
            if event.type == "call_waiting" and event.child and self.sub_agents:
                self.below.setdefault(event.call_id, Cursor(event.child, 0, True))
            elif event.type == "call_ended" and (ended := self.below.pop(event.call_id, None)):
                while rest := await self._read_below(store, [ended]):
                    found += rest
            self.after = event.id
            found.append(event)
        return found

    async def _read_below(self, store: RunStore, cursors: "list[Cursor]") -> list[events.Event]:
        found = []
        for cursor, batch in zip(
            cursors, await asyncio.gather(*(one.read(store) for one in cursors)), strict=True
        ):
            for event in batch:
                event.id, event.run_id = self.after, event.run_id or cursor.run_id
            found += batch
        return found


async def next_events(
    store: RunStore,
    cursor: Cursor,
    same: SameRun,
    follow: bool,
    holds_slot: bool = False,
    forever: bool = False,
) -> list[events.Event]:
    """Empty once there will be no more, or at once without `follow`."""
    store = store.patient
    with store.runs.notices(cursor.run_id, of_events=True) as notice:
        while True:
            # The status first: a run that has stopped has stored its last event too.
            same.check(run := (await reasons.state(store, cursor.run_id)).run)
            if run.items and cursor.sub_agents:
                raise InvalidInput(
                    f"Run {run.id} is a map. For an item's events, follow one of its children()."
                )
            if found := await cursor.read(store):
                same.check(await store.runs.get(cursor.run_id))
            if found or not ((run.status.moves_by_itself or forever) and follow):
                return found
            if holds_slot:
                await _refuse_if_starved(store, cursor.run_id)
            await _next(notice, _LOOK_BELOW if cursor.below else _LOOK_SOON)
