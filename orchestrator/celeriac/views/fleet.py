"""The live workers, and why a run is not moving."""

from collections import Counter

import msgspec

from celeriac.store.records import JobRecord, RunRecord
from celeriac.store.run_store import RunStore
from celeriac.views.format import when

_REASONS = {
    "approval": "needs approval",
    "lost": "its outcome is unknown, and a person must decide",
    "deferred": "its outcome is to be supplied",
    "agent": "a sub-agent is at work",
    "key": "an earlier call has the same key",
    "limit": "at its concurrency or rate limit",
    "halt": "held until the run is resumed",
}


class Worker(msgspec.Struct):
    worker: str
    queues: list[str]
    tools: list[str]
    agents: list[str]
    has_key: bool | None = None
    """None on a worker that takes no turns."""


async def workers(store: RunStore) -> list[Worker]:
    found = {}
    for blob in (await store.call("fleet", {})).blobs:
        about = msgspec.json.decode(blob)
        # Lua writes an empty list as an object, and a prefork worker reports once per process.
        lists = {name: list(about.get(name, ())) for name in ("queues", "tools", "agents")}
        found[about["worker"]] = msgspec.convert(about | lists, Worker)
    return sorted(found.values(), key=lambda worker: worker.worker)


def queue_name(store: RunStore, queue: str) -> str:
    """As the user named it, without the app's name that it carries in Redis."""
    return queue.removeprefix(store.connections.client.prefix.split(":")[1] + ".")


async def why_waiting(store: RunStore, run: RunRecord) -> list[str]:
    if not run.status.moves_by_itself:
        return [run.reason] if run.reason else []
    [(_, calls, turn)] = await store.rounds([run.round])
    served = {queue for worker in await workers(store) for queue in worker.queues}

    def reason(job: JobRecord) -> str | None:
        if (job.state == "queued" or job.why == "window") and job.queue not in served:
            return f"no worker on queue {queue_name(store, job.queue)}"
        if job.why == "sleep" and job.due:
            return f"asleep until {when(job.due)}"
        return job.note if job.why == "timer" else _REASONS.get(job.why or "")

    counts = Counter((job.name, why) for job in [*calls, turn] if (why := reason(job)))
    return [
        f"{name}{f' ({count:,} calls)' * (count > 1)}: {why}" for (name, why), count in counts.most_common(10)
    ]
