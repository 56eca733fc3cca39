"""Why a run is not moving.

Redis sets the reason itself where it knows one. For the rest it takes a look at the fleet, and when no
worker is left nobody but a reader can do that. So whoever reads such a run works it out, and stores it.
"""

import time
from collections import Counter

from celeriac.store.calls import WholeRound
from celeriac.store.records import Status, moment
from celeriac.store.run_store import RunStore
from celeriac.store.runs import State
from celeriac.store.schema import JobDoc, RunDoc
from celeriac_workers.engine.schema import job_id, place_of

FREE_SLOT = "waits for a free slot"
_STILL_FOR = 1000  # Milliseconds, before a run counts as not moving.
_LOOK_EVERY = 1.0
_SUB_AGENTS_ASKED = 3
_REASONS = {
    "approval": "needs approval",
    "lost": "its outcome is unknown, and a person must decide",
    "deferred": "its outcome is to be supplied",
    "agent": "a sub-agent is at work",
    "order": "an earlier call of this turn has the same key",
    "limit": "at its concurrency or rate limit",
    "budget": "turns under way have reserved the rest of the budget",
    "tenant": "turns under way have reserved the rest of its tenant's budget",
    "cache": "a sibling is filling the prompt cache",
    "api": "the API is limiting this fleet",
    "paused": "held until the run is resumed",
}
_looked: dict[tuple[str, int], float] = {}


async def state(store: RunStore, run_id: str, with_answer: bool = False) -> State:
    """A run's state, with its reason brought up to date."""
    found = await store.runs.state(run_id, with_answer)
    since = found.still_since
    if (
        since is None
        or found.now - since < _STILL_FOR
        or time.monotonic() - _looked.get((run_id, since), 0) < _LOOK_EVERY
    ):
        return found
    if len(_looked) > 10_000:
        _looked.clear()
    _looked[run_id, since] = time.monotonic()
    reason = await _stuck(store, found.run)
    if reason == found.run.reason:
        return found
    await store.runs.explain(run_id, since, reason)
    return await store.runs.state(run_id, with_answer)


async def _stuck(store: RunStore, run: RunDoc) -> str | None:
    newest = await store.calls.whole_round(run.round)
    at_work = [
        job.child
        for job in newest.calls
        if job.child and job.why == "agent" and job.counted in (None, "agent_runs_and_asks")
    ]
    at_work += await store.maps.open_items(run.id, _SUB_AGENTS_ASKED) if run.items else []
    if not at_work:
        return "; ".join((await why_waiting(store, run, newest, counted=False))[:3]) or None
    below = [(await state(store, child)).run for child in at_work[:_SUB_AGENTS_ASKED]]
    stuck = all(child.status == Status.RUNNING and child.reason for child in below)
    return f"{'Item' if run.items else 'Sub-agent'} {below[0].id}: {below[0].reason}" if stuck else None


async def why_waiting(
    store: RunStore, run: RunDoc, newest: WholeRound | None = None, counted: bool = True
) -> list[str]:
    """A line for each thing that its jobs wait for, the commonest first."""
    if run.items or not run.status.moves_by_itself:
        return [run.reason] if run.reason else []
    _, calls, turn = newest or await store.calls.whole_round(run.round)
    batch = turn.batch and await store.calls.job(job_id(turn.batch, 0))
    if batch:
        return [f"{turn.name}: waits for a Message Batch; {batch.note or 'it is being gathered or sent'}"]
    workers = await store.fleet.workers()
    served = {queue for worker in workers for queue in worker.queues}
    holders = {
        line: await _holder(store, line)
        for line in list({j.line: None for j in calls if j.line and j.why == "key"})[:10]
    }

    def reason(job: JobDoc) -> str | None:
        queue = store.fleet.queue_name(job.queue)
        if job.state == "queued" or job.why in ("window", "share"):
            if job.queue not in served:
                return f"no worker on queue {queue}"
            if job.passes:
                return f"no worker on queue {job.queue} has '{job.name}' yet"
            return (
                f"{FREE_SLOT} on queue {queue}"
                if store.now - (job.sent or (job.created if job.why == "share" else store.now)) >= _STILL_FOR
                else None
            )
        if job.why == "sleep" and job.due:
            return f"asleep until {moment(job.due):%Y-%m-%d %H:%M:%S} UTC"
        if job.why == "agent" and job.counted:
            return "a sub-agent waits" if job.counted == "agent_waits" else "a sub-agent needs a person"
        if job.why == "key":
            return f"its key is held by {holders.get(job.line or '', 'another call')}"
        return job.note if job.why == "timer" else _REASONS.get(job.why or "")

    counts = Counter((job.name, why) for job in [*calls, turn] if (why := reason(job)))
    return [
        f"{name}{f' ({count:,} calls)' * (counted and count > 1)}: {why}"
        for (name, why), count in counts.most_common(10)
    ]


async def _holder(store: RunStore, line: str) -> str:
    for holder in await store.fleet.holders(line):
        if job := await store.calls.job(holder):
            [found] = await store.calls.rounds([place_of(holder)[0]])
            return f"call {holder} ({job.name}) of run {found.scope}"
    return "another call"
