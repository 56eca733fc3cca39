"""Tools that need run state. They are served on the turn queue."""

from collections.abc import Callable
from typing import Any

from celeriac.errors import DefinitionError
from celeriac_workers.tools.options import Queue
from celeriac_workers.tools.tool import Tool


def builtin(function: Callable[..., Any], **options: Any) -> Tool:
    return Tool.from_function(function, options | {"queue": Queue.TURNS})


def refuse(options: dict[str, Any], **reasons: str) -> None:
    """The options that this tool could only ignore."""
    for name, reason in reasons.items():
        if options.get(name) is not None:
            raise DefinitionError(f"Tool '{options['name']}' cannot take {name}=. {reason}.")
