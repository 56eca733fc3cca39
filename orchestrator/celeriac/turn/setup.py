"""What a turn takes from this worker's own definitions: code, secrets, and what the agent still allows."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from celeriac.claude.output import OutputType
from celeriac.claude.prices import Price
from celeriac_workers.tools.hooks import Hooks
from celeriac_workers.tools.tool import Rules, Tool


@dataclass(frozen=True)
class Setup:
    model: str
    params: dict[str, Any]
    """For their secrets, and for a run from format 1. Otherwise the run's own count."""
    output: OutputType | None
    prices: Mapping[str, Price]
    tools: dict[str, Tool]
    """All of the app's."""
    allows: Callable[[str], bool]
    list_sources: Callable[[], None]
    """Blocks while servers that have not listed their tools yet do so."""
    queue_for: Callable[[Rules], str]
    call_hooks: Hooks
    turn_hooks: Hooks
    defined_at: float = field(default_factory=lambda: time.time() * 1000)

    def has_withdrawn(self, tool: str, run_created: int, own_tools: bool) -> bool:
        """A tool that this process has never heard of, in a run that is newer than it, is one that a
        deploy is bringing. Its call waits for a worker that has it."""
        allowed = tool in self.tools if own_tools else self.allows(tool)
        return not allowed and (tool in self.tools or run_created < self.defined_at)


def withdrawn(tool: str) -> str:
    return f"The tool {tool} has been withdrawn from this agent, so it did not run. Go on without it."
