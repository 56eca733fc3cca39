"""What follows from a round's calls. Lua keeps these up to date; imports and the audit work them out
afresh."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from celeriac.store.schema import JobDoc
from celeriac_workers.engine.schema import Member

_COUNTED = ("approval", "lost", "deferred", "sleep", "order")


def label_of(job: JobDoc) -> str | None:
    """What a call is counted under. For one that waits for a sub-agent, that one's status decides."""
    return "running" if job.state == "running" else job.why if job.why in _COUNTED else None


def round_figures(calls: Sequence[JobDoc]) -> dict[str, Any]:
    done = [job for job in calls if job.state == "done"]
    return {
        "open": len(calls) - len(done),
        "bytes": sum(job.size + job.media for job in done),
        "counts": dict(Counter(job.counted for job in calls if job.counted)),
        "latest": {job.name: job.index for job in done if not job.failure},
    }


def chain_by_key(members: Iterable[Member]) -> None:
    """Have each member that has a key follow the one before it that has the same."""
    last: dict[str, int | None] = {}
    for member in members:
        if member.limits and member.limits[0].is_key:
            member.after, last[member.limits[0].name] = last.get(member.limits[0].name), member.index
