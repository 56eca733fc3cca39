"""A tool that waits in Redis, and not in a worker."""

import time
from typing import Annotated, Any

from pydantic import AwareDatetime, Field

from celeriac.builtins import builtin, refuse
from celeriac_workers.engine.schema import Fallback
from celeriac_workers.engine.verdicts import Wait
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.tool import Tool

WAKING = "The wait is over."
_TEN_YEARS = 10 * 366 * 86400


def sleep(
    seconds: Annotated[float, Field(ge=0, le=_TEN_YEARS)] | None = None, until: AwareDatetime | None = None
) -> Any:
    """Wait, then go on. Waiting costs nothing, even for days.

    Other calls of the same turn do not wait for it, so make a call that must come later in the next turn.

    Args:
        seconds: How long to wait.
        until: When to wake, in ISO 8601 with a UTC offset. Give this or `seconds`.
    """
    if (seconds is None) == (until is None):
        raise ToolError("Give either `seconds` or `until`.")
    delay = max(until.timestamp() - time.time(), 0) if until else seconds
    return Wait("sleep", delay, Fallback(f'"{WAKING}"'))


def make_sleep(options: dict[str, Any]) -> Tool:
    options = {"name": "sleep", "read_only": True} | options
    holds_nothing = "A sleep holds nothing while it lasts"
    refuse(
        options,
        queue="It runs where turns do",
        timeout="Claude says how long it lasts; approval= can guard a long one",
        concurrency=holds_nothing,
        key=holds_nothing,
    )
    return builtin(sleep, **options)
