"""The documents that Redis keeps, as Python reads them."""

import enum
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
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


def read_status(text: str) -> Status:
    try:
        return Status(text.strip().lower().replace("canceled", "cancelled"))
    except ValueError:
        raise InvalidInput(f"{text!r} is no status. Use one of: {', '.join(Status)}.") from None


@dataclass(frozen=True)
class Budget:
    """Limits for a run and its sub-agents together. None keeps the default; `math.inf` lifts it."""

    usd: float | None = None
    tokens: float | None = None
    turns: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not (isinstance(limit, int | float) and limit > 0):
                raise InvalidInput(f"Budget({name}={limit!r}) is no limit. Give a number above zero.")

    def limits(self) -> dict[str, float]:
        return {name: min(limit, 1e18) for name, limit in vars(self).items() if limit is not None}


DEFAULT_BUDGET = Budget(tokens=50_000_000, turns=1000)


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


class RunRecord(Struct, kw_only=True):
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
    round: str
    spec: str
    results_bytes: int


class RoundRecord(Struct):
    size: int
    open: int
    resting: int
    ungathered: bool = False
    """Its results are not in the log yet."""
    reply_at: int = 0
    latest: dict[str, int] = {}
    """For each tool, its last call that succeeded."""


class Decision(Struct, frozen=True):
    decision: str
    by: str
    at: int
    reason: str | None = None


class JobRecord(Struct, kw_only=True):
    """A call or a turn. Times are Redis's, in milliseconds since 1970."""

    id: str = ""
    name: str
    state: str
    why: str | None = None
    note: str | None = None
    queue: str = ""
    summary: str = ""
    failure: str | None = None
    size: int = 0
    media: int = 0
    attempt: int = 0
    worker: str | None = None
    task: str | None = None
    created: int
    sent: int | None = None
    started: int | None = None
    left: int | None = None
    """When it gave up its slot, if its outcome came later."""
    ended: int | None = None
    due: int | None = None
    progress: str | None = None
    child: str | None = None
    decisions: list[Decision] = []
    usage: Usage | None = None
    stop: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Call:
    """One call of a run."""

    id: str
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


read_job = msgspec.json.Decoder(JobRecord).decode
read_round = msgspec.json.Decoder(RoundRecord).decode
read_run = msgspec.json.Decoder(RunRecord).decode
