"""Waiting for a run's answer or its next events."""

import asyncio
import contextlib

from celeriac import events, inputs
from celeriac.errors import InvalidInput, RedisUnavailable, RunCancelled, RunFailed, RunPaused
from celeriac.runs import reasons
from celeriac.store.records import Status
from celeriac.store.run_store import RunStore

# A notice can be lost with its connection, so waiting never relies on one.
_LOOK_AGAIN, _LOOK_AGAIN_FOR_EVENTS = 5.0, 2.0
_ERRORS = {Status.FAILED: RunFailed, Status.CANCELLED: RunCancelled, Status.PAUSED: RunPaused}


async def _next(notice: asyncio.Event, longest: float) -> None:
    timer = asyncio.get_running_loop().call_later(longest, notice.set)
    try:
        await notice.wait()
    finally:
        timer.cancel()
    notice.clear()


async def answer(store: RunStore, run_id: str, timeout: float | None) -> bytes:
    inputs.expect(InvalidInput, timeout=(timeout, float | int | None))
    state = None
    with store.runs.notices(run_id, of_events=False) as notice, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await _next(notice, 0.02)  # The subscription has begun, so nothing is missed from here on.
            while (
                state := await store.patient.runs.state(run_id, with_answer=True)
            ).run.status.moves_by_itself:
                await _next(notice, _LOOK_AGAIN)
    if (
        state is None or state.run.status.moves_by_itself
    ):  # However short the timeout, an ended run gives its answer.
        with contextlib.suppress(RedisUnavailable):
            state = await reasons.state(store, run_id, with_answer=True)
    if state is None or state.run.status.moves_by_itself:
        why = f" {state.run.reason}" if state and state.run.reason else ""
        raise TimeoutError(f"Run {run_id} has no answer after {timeout} s. It goes on; ask again later.{why}")
    if state.run.status in _ERRORS:
        raise _ERRORS[state.run.status](run_id, state.run.reason or "")
    return state.answer


async def next_events(store: RunStore, run_id: str, after: int, follow: bool) -> list[events.Event]:
    """Empty once there will be no more, or at once without `follow`."""
    store = store.patient
    with store.runs.notices(run_id, of_events=True) as notice:
        while True:
            # The status first: a run that has stopped has stored its last event too.
            moves = (await reasons.state(store, run_id)).run.status.moves_by_itself
            found = await store.runs.events(run_id, after)
            if found or not (moves and follow):
                return found
            await _next(notice, _LOOK_AGAIN_FOR_EVENTS)
