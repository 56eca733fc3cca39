"""Tools that need run state. They are served on the turn queue."""

from collections.abc import Callable
from typing import Any

from celeriac_workers.tools.options import Queue
from celeriac_workers.tools.tool import Tool


def builtin(function: Callable[..., Any], **options: Any) -> Tool:
    return Tool.from_function(function, {"queue": Queue.TURNS, **options})
