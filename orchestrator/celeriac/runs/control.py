"""All that can be asked of a run, as coroutines. `Run` wraps them for plain and for async callers."""

import asyncio
import contextlib
import getpass
from collections.abc import Iterator
from typing import Any

import msgspec

from celeriac import events, inputs
from celeriac.claude.reply import dump
from celeriac.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    RedisUnavailable,
    RunCancelled,
    RunFailed,
    RunPaused,
)
from celeriac.store.records import Budget, Call, JobRecord, Status, read_round
from celeriac.store.run_store import RunStore
from celeriac.turn.gather import gather
from celeriac_workers.text import repair

_LOOK_AGAIN = 5.0  # A notice can be lost with its connection, so waiting never relies on one.
_EVENTS_AT_ONCE = 2000
_ERRORS = {Status.FAILED: RunFailed, Status.CANCELLED: RunCancelled, Status.PAUSED: RunPaused}
_FOR_A_PERSON = ("approval", "deferred", "lost")


@contextlib.contextmanager
def _notices(store: RunStore, channel: str) -> Iterator[asyncio.Event]:
    notice = asyncio.Event()
    with store.connections.channels.listening(channel, lambda _: notice.set()):
        yield notice


async def _next(notice: asyncio.Event, longest: float = _LOOK_AGAIN) -> None:
    timer = asyncio.get_running_loop().call_later(longest, notice.set)
    try:
        await notice.wait()
    finally:
        timer.cancel()
    notice.clear()


async def answer(store: RunStore, run_id: str, timeout: float | None) -> bytes:
    inputs.expect(InvalidInput, timeout=(timeout, float | int | None))
    state = None
    with _notices(store, f"status:{run_id}") as notice, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await _next(notice, 0.02)  # The subscription has begun, so nothing is missed from here on.
            while (state := await store.state(run_id))[0].status.moves_by_itself:
                await _next(notice)
    if state is None:  # However short the timeout, a run that has ended gives its answer.
        with contextlib.suppress(RedisUnavailable):
            state = await RunStore(store.connections).state(run_id)
    if state is None or state[0].status.moves_by_itself:
        raise TimeoutError(f"Run {run_id} has no answer after {timeout} s. It goes on; ask again later.")
    record, output = state
    if record.status in _ERRORS:
        raise _ERRORS[record.status](run_id, record.reason or "")
    return output


async def next_events(store: RunStore, run_id: str, after: int, follow: bool) -> list[events.Event]:
    """Empty once there will be no more, or at once without `follow`."""
    with _notices(store, f"events:{run_id}") as notice:
        while True:
            # The status first: a run that has stopped has stored its last event too.
            moves = (await store.run(run_id)).status.moves_by_itself
            [stored] = await store.read(("LRANGE", f"events:{run_id}", after, after + _EVENTS_AT_ONCE - 1))
            if stored or not (moves and follow):
                return [events.read(position, event) for position, event in enumerate(stored, after + 1)]
            await _next(notice)


async def messages(store: RunStore, run_id: str) -> list[dict[str, Any]]:
    while True:
        run = await store.run(run_id)
        log, [doc], [newest] = await store.read(
            ("LRANGE", f"log:{run_id}", 0, -1),
            ("HGET", f"round:{run.round}", "round"),
            ("LINDEX", f"rounds:{run_id}", -1),
        )
        if newest.decode() == run.round:
            break
    history: list[dict[str, Any]] = [msgspec.json.decode(message) for message in log]
    # Results enter the log with the next turn. A run that stopped before it shows them as they will be.
    if (record := read_round(doc)).ungathered and not record.open:
        found = await store.call("outcomes", {"round": run.round, "budget": run.results_bytes})
        results = await gather(store, run.round, run.turn, run.results_bytes, found.blobs)
        history.append({"role": "user", "content": results})
    return history


async def describe_calls(store: RunStore, run_id: str, jobs: list[JobRecord]) -> list[Call]:
    calls = []
    for job, (given, out, trace) in zip(
        jobs, await store.job_data([job.id for job in jobs], "in", "out", "trace"), strict=True
    ):
        returned = job.state == "done" and not job.failure  # It may have ended since it was read.
        calls.append(
            Call(
                id=job.id,
                run_id=run_id,
                name=job.name,
                arguments=msgspec.json.decode(given),
                state=job.state,
                why=job.why,
                attempt=job.attempt,
                worker=job.worker,
                failure=job.failure,
                output=msgspec.json.decode(out) if returned else None,
                error=out.decode() if job.failure else None,
                traceback=trace.decode() or None,
                decisions=job.decisions,
            )
        )
    return calls


async def all_calls(store: RunStore, run_id: str) -> list[Call]:
    await store.run(run_id)
    rounds = await store.rounds(await store.round_ids(run_id))
    return await describe_calls(store, run_id, [job for _, jobs, _ in rounds for job in jobs])


async def pending(store: RunStore, run_id: str, reasons: tuple[str, ...] = _FOR_A_PERSON) -> list[Call]:
    [(_, jobs, _)] = await store.rounds([(await store.run(run_id)).round])
    own = await describe_calls(store, run_id, [job for job in jobs if job.why in reasons])
    below = await asyncio.gather(
        *(pending(store, j.child, reasons) for j in jobs if j.child and j.why == "agent")
    )
    return own + [call for calls in below for call in calls]


async def send(store: RunStore, run_id: str, blocks: list[dict[str, Any]]) -> None:
    args = {"id": run_id, "text": inputs.text_of(blocks), "share": inputs.share_of_limit(blocks)}
    if (await store.change("send", args, dump(blocks))).refused:
        raise InvalidInput(
            f"With those that Claude has yet to read, this message is over {inputs.LIMITS}. "
            "Send it after the next turn."
        )


async def resume(store: RunStore, run_id: str, budget: Budget | None) -> None:
    inputs.expect(InvalidInput, budget=(budget, Budget | None))
    refusal = (
        await store.change("resume", {"id": run_id, "budget": budget.limits() if budget else {}})
    ).value
    if refusal.get("refused") == "ended":
        raise Conflict(
            f"Run {run_id} is {refusal['detail']}, so there is nothing to resume. send() continues it."
        )
    if refusal:
        raise InvalidInput(f"Run {run_id} uses a model with no known price. Set a budget in tokens or turns.")


async def decide(
    store: RunStore,
    run_id: str,
    call_id: str,
    decision: str,
    by: str | None,
    reason: str | None = None,
    *blobs: bytes,
) -> None:
    args = {"id": run_id, "call": repair(call_id), "decision": decision, "by": repair(by or _local_user())}
    answer = await store.change("decide", args | ({"reason": repair(reason)} if reason else {}), *blobs)
    if answer.refused == "no_call":
        raise NotFound(f"Run {run_id} has no call {call_id!r}. pending() lists those that wait.")
    if answer.refused:
        raise Conflict(f"Call {call_id} cannot be {decision}: its state is '{answer.value['detail']}'.")


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unknown"
