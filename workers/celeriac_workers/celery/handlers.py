"""All that this package knows of the layer above it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from celeriac_workers.engine.claims import Grant
from celeriac_workers.engine.schema import Kind
from celeriac_workers.engine.script import Script
from celeriac_workers.loops import BackgroundLoop


class Handler(NamedTuple):
    """Code for a job. `run` takes a claim and gives a verdict: on `loop`, or in a thread if None."""

    run: Callable[..., Any]
    loop: BackgroundLoop | None


@dataclass(frozen=True)
class Handlers:
    script: Script
    grant_types: Mapping[Kind, type[Grant]]
    names: Callable[[], list[tuple[Kind, str]]]
    """The jobs that `find` has code for."""
    find: Callable[[Kind, str], Handler | None]
    describe: Callable[[list[str]], dict[str, Any]]
    """Given a starting worker's queues, gets ready, and says what operators should know of it."""
    wait_until_usable: Callable[[], Awaitable[None]]
    """A worker takes no job before this returns."""
    retention: float | None
