"""How Claude names a stored result: `r3-17` is call 17 of turn 3, and `r3` is all of that turn's.

A reference is relative to its run, so it cannot reach into another, and it still holds in a fork.
"""

import re

from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc
from celeriac_workers.engine.schema import job_id
from celeriac_workers.tools.call import ToolError

_REFERENCE = re.compile(r"r(\d{1,9})(?:-(\d{1,9}))?")


def reference(turn: int, index: int | None = None) -> str:
    return f"r{turn}" if index is None else f"r{turn}-{index}"


async def whole_round(store: RunStore, run_id: str, name: str) -> tuple[int, list[JobDoc]] | None:
    found = _REFERENCE.fullmatch(name)
    ids = (
        await store.calls.round_ids(run_id, int(found[1]), int(found[1]) + 1)
        if found and not found[2]
        else []
    )
    return (int(name[1:]), (await store.calls.whole_round(ids[0])).calls) if ids else None


async def find(store: RunStore, run_id: str, name: str) -> JobDoc:
    """The finished call that a reference names, or the latest success of the tool of that name."""
    if not _REFERENCE.fullmatch(name):
        name = (await _latest(store, run_id)).get(name, name)
    if (found := _REFERENCE.fullmatch(name)) and found[2]:
        for round_id in await store.calls.round_ids(run_id, int(found[1]), int(found[1]) + 1):
            job = await store.calls.job(job_id(round_id, int(found[2])))
            if job and job.state == "done":
                return job
    known = ", ".join(f"{tool} ({ref})" for tool, ref in (await _latest(store, run_id)).items())
    choices = f"The latest result of each tool: {known}." if known else "No tool has returned a result yet."
    raise ToolError(f"No earlier turn of this run has a result {name[:100]!r}. {choices}")


async def output(store: RunStore, run_id: str, name: str) -> bytes:
    job = await find(store, run_id, name)
    if job.failure:
        raise ToolError(f"The call {name} failed, so it has no values to take.")
    return await store.calls.value(job, "out")


async def _latest(store: RunStore, run_id: str) -> dict[str, str]:
    rounds = await store.calls.rounds(await store.calls.round_ids(run_id))
    return {
        tool: reference(turn, index)
        for turn, record in enumerate(rounds)
        if not record.open
        for tool, index in record.latest.items()
    }
