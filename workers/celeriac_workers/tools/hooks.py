"""Users' code around every call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from celeriac_workers.guests import loops as guest_loops
from celeriac_workers.tools.context import Context


@dataclass(slots=True)
class CallHook:
    """Before the call, assign to `arguments`, and after it to the outcome's fields. Or raise `ToolError`."""

    name: str
    arguments: dict[str, Any]
    context: Context
    output: Any = None
    attachments: list[dict[str, Any]] = field(default_factory=list)
    """The API's blocks, for which `output` holds placeholders."""
    error: str | None = None
    """What Claude is to be told. While it is set, the call has failed."""


@dataclass
class Hooks:
    before: list[Callable[[Any], object]] = field(default_factory=list)
    after: list[Callable[[Any], object]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.before or self.after)


def run_all(hooks: Sequence[Callable[[Any], object]], subject: object) -> None:
    """From a thread. Async ones run on the loop of async tools, so they can share clients with them."""
    for hook in hooks:
        if inspect.iscoroutine(work := hook(subject)):
            guest_loops.wait(getattr(hook, "__name__", "hook"), lambda: work)
