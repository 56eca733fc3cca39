"""What callers are told of runs and calls."""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

from msgspec import Struct

from celeriac.errors import InvalidInput


class Status(enum.StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def moves_by_itself(self) -> bool:
        return self in (Status.RUNNING, Status.WAITING)

    @property
    def has_ended(self) -> bool:
        return self in (Status.DONE, Status.FAILED, Status.CANCELLED)


def read_status(text: str) -> Status:
    try:
        return Status(text.strip().lower().replace("canceled", "cancelled"))
    except ValueError:
        raise InvalidInput(f"{text!r} is no status. Use one of: {', '.join(Status)}.") from None


class Usage(Struct, frozen=True):
    """What a run has spent, with its sub-agents and with replies that were discarded."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    turns: int = 0
    usd: float = 0.0
    unpriced: int = 0
    """Turns on a model with no known price, which `usd` leaves out."""

    @property
    def prompt_tokens(self) -> int:
        return self.input_tokens + self.cache_read_input_tokens + self.cache_creation_input_tokens

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


class UsageRow(Usage, frozen=True, kw_only=True):
    """What one agent has spent for one tenant on one day, in UTC."""

    tenant: str | None
    agent: str
    day: date


class Items(Struct, kw_only=True, omit_defaults=True):
    """How far a map has come."""

    total: int
    started: int
    counts: dict[str, int]
    complete: bool = False
    """It has been given all its items."""
    seconds_left: int | None = None
    """At the pace so far."""

    @property
    def done(self) -> int:
        return self.counts.get("done", 0)

    @property
    def failed(self) -> int:
        """Or cancelled."""
        return self.counts.get("failed", 0)


class RunInfo(Struct, kw_only=True):
    """Times are in milliseconds since 1970."""

    id: str = ""
    agent: str
    status: Status
    reason: str | None = None
    prompt: str
    """Its first 200 characters."""
    created: int
    updated: int
    turn: int
    usage: Usage
    budget: dict[str, float]
    asks: bool = False
    """It, or one of its sub-agents, needs a person."""
    parent: str | None = None
    tenant: str | None = None
    labels: dict[str, str] = {}
    items: Items | None = None
    """Of a map."""


class Decision(Struct, frozen=True):
    decision: str
    by: str
    at: int
    reason: str | None = None
    question: int | None = None
    """Which of the call's questions it answers, from 1."""
    edit: str | None = None
    """The arguments that the person put in place of Claude's, as JSON."""


@dataclass(frozen=True)
class Call:
    """One call of a run."""

    id: str
    """While it asks a person for a second time or more, this ends in `~` and the question's number."""
    run_id: str
    name: str
    arguments: Any
    state: str
    """held, queued, running, waiting or done."""
    why: str | None
    """What it waits for: approval, deferred, lost, sleep, agent; or what holds it."""
    attempt: int
    worker: str | None
    failure: str | None
    """error, invalid, timeout, unknown, crashed, denied or cancelled."""
    output: Any
    error: str | None
    traceback: str | None
    decisions: list[Decision]


def moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
