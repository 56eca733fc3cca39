"""All that this package knows of the layer above it."""

import enum
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from celeriac_workers.engine.claims import Grant
from celeriac_workers.engine.schema import Kind
from celeriac_workers.engine.script import Script


class Place(enum.Enum):
    THREAD = enum.auto()
    GUEST_LOOP = enum.auto()
    ENGINE_LOOP = enum.auto()
    """Only for our own code."""


class Handler(NamedTuple):
    """Code for a job. `run` takes a claim and gives a verdict."""

    run: Callable[..., Any]
    place: Place


@dataclass(frozen=True)
class Handlers:
    script: Script
    grant_types: Mapping[Kind, type[Grant]]
    names: Callable[[], list[tuple[Kind, str]]]
    """The jobs that `find` has code for."""
    find: Callable[[Kind, str], Handler | None]
    queues: Callable[[], set[str]]
    """Those that its jobs go to."""
    agents_queues: Callable[[], set[str]]
    """Those that agents name for their turns, as the user wrote them."""
    job_of_task: Callable[[str], str]
    """For a revoked task that is no call: the job that would keep it."""
    describe: Callable[[list[str]], dict[str, Any]]
    """Given a starting worker's queues, gets ready, and says what operators should know of it."""
    wait_until_usable: Callable[[], Awaitable[None]]
    """A worker takes no job before this returns."""
    close: Callable[[], None]
    """When a worker's process ends."""
    upkeep: Callable[[], dict[str, Any]]
    """What the rescuer passes to the hook `sweep`."""
