"""Tools that need run state. They are served on the turn queue."""

from collections.abc import Callable
from typing import Any

from celeriac.turn.members import TURN_QUEUE
from celeriac_workers.tools.tool import Tool


def builtin(function: Callable[..., Any], **options: Any) -> Tool:
    return Tool.from_function(function, {"queue": TURN_QUEUE, **options})
