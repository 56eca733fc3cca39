"""What is kept of each stage, as the plan of its round."""

import msgspec

from celeriac.store.run_store import RunStore


class Stage(msgspec.Struct, omit_defaults=True, kw_only=True):
    ids: list[int] = []
    """The interpreter's id for each of the round's calls."""
    digest: str = ""
    """Of those calls, which a rebuilt program must make again."""
    now: int = 0
    interpreter: str = ""
    line: int = 0
    """Where it was blocked."""
    printed: str = ""
    printed_so_far: int = 0
    calls_so_far: int = 0
    sent: dict[str, int] = {}
    """By tool, the calls so far that may change something."""


async def stages(
    store: RunStore, run_id: str, first: int = 0, end: int | None = None
) -> list[tuple[str, Stage]]:
    """Those that made calls, each with its round."""
    ids = await store.calls.round_ids(run_id, first, end)
    plans = await store.calls.plans(ids)
    return [
        (one, msgspec.json.decode(plan, type=Stage)) for one, plan in zip(ids, plans, strict=True) if plan
    ]
