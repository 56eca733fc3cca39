"""The engine's documents: the one list of their fields. Lua may use no other, and a test checks that.

Times are in milliseconds since 1970, by `clock.lua`. The layer above adds its own fields in subclasses.
"""

import enum
from typing import Literal

from msgspec import Struct

FORMAT = 2


class Kind(enum.StrEnum):
    CALL = "call"
    """A member of a chord."""
    TURN = "turn"
    """A chord's body."""
    NOTICE = "notice"
    START = "start"
    BATCH = "batch"
    """These stand alone."""


class Limit(Struct, omit_defaults=True, frozen=True):
    """Across the fleet: so many at once, and so many starts per `period` milliseconds."""

    name: str
    concurrency: int | None = None
    rate: int | None = None
    period: int | None = None
    is_key: bool = False


class Member(Struct, omit_defaults=True, kw_only=True):
    """A job as it enters a round, with the rules that Redis applies to it."""

    name: str
    kind: Kind = Kind.CALL
    index: int | None = None
    """Its place in the round. The body has none."""
    queue: str = ""
    summary: str = ""
    """Its arguments, as far as task events may show them."""
    shape: str | None = None
    """A digest of the parameters that its caller was told of."""
    safe: bool = False
    """May run again after its worker is lost."""
    read_only: bool = False
    needs_approval: bool = False
    """Goes to a worker first only to be checked, and may then wait for a person."""
    wants_context: bool = False
    delegates: bool = False
    """Hands its work to a sub-agent."""
    reviewed: bool = False
    """A worker must see its result, even one that comes from elsewhere."""
    ask_if_lost: bool = False
    timeout: float | None = None
    soft_timeout: float | None = None
    """Celery's soft time limit, for the pools that have one."""
    retries: int = 0
    limits: tuple[Limit, ...] = ()
    after: int | None = None
    """The index of a member that must end first."""
    invalid: str | None = None
    """It never runs, and ends with this error."""


class Fallback(Struct, omit_defaults=True, frozen=True):
    """The outcome of a waiting job whose time is up."""

    output: str
    failure: str | None = None


class Recall(Struct, omit_defaults=True, frozen=True):
    cancelled: str | None = None
    """Why. With none, the job timed out."""


class Job(Member, omit_defaults=True, kw_only=True):
    id: str = ""
    """Follows from where the document lives, and is not stored in it."""
    state: Literal["idle", "held", "queued", "running", "waiting", "done"]
    """
    idle     not due yet: a body, or a member of a round that is not sealed
    held     will go out by itself; why = order, key, limit, window, share, budget, tenant, cache, api,
    timer, paused
    queued   its message is on the way
    running  claimed
    waiting  its outcome comes later; why = approval, lost, sleep, deferred, agent, batch, run
    done     it has its one outcome
    """
    why: str | None = None
    note: str | None = None
    line: str | None = None
    """The line that it is held in."""
    before: int | None = None
    """The index of the member whose `after` this one is."""
    admitted: bool = False
    """It holds its limits under its own id."""
    cleared: bool = False
    """Approved, or found to need no approval."""
    in_review: bool = False
    fails: bool = False
    """What is in review is an error's text."""
    question: int = 0
    """How often it has asked a person."""
    token: str | None = None
    worker: str | None = None
    task: str | None = None
    """The id of the Celery task that claimed it last."""
    parent: str | None = None
    """For a body, the task whose outcome completed the round."""
    sends: int = 0
    same_task: int = 0
    """How many of those kept the task's id, as a Celery retry does."""
    void: int | None = None
    """Its tasks up to this number were called back, and cannot claim it."""
    keeps_task: bool = False
    """The next one will."""
    attempt: int = 0
    failures: int = 0
    losses: int = 0
    passes: int = 0
    """How often workers have left it to others since it was last claimed."""
    created: int
    sent: int | None = None
    started: int | None = None
    left: int | None = None
    """When it gave up its worker, if its outcome came later."""
    ended: int | None = None
    due: int | None = None
    fallback: Fallback | None = None
    recalled: Recall | None = None
    failure: str | None = None
    size: int = 0
    media: int = 0
    """The sizes of its output and its attachments."""
    draft: str | None = None
    """The round that it has opened, and not sealed yet."""


class Window(Struct):
    size: int
    out: int
    behind: int


class Round(Struct, omit_defaults=True, kw_only=True):
    id: str = ""
    scope: str
    """What it belongs to. To the layer above, a run."""
    root: str
    parent: str | None = None
    """Celery's lineage: the first task of its family, and the one that opened it."""
    size: int
    open: int
    bytes: int
    """Of its members' outcomes."""
    armed: bool = False
    """The body goes out as soon as no member is open."""
    disposable: bool = False
    """It is deleted as soon as no member is open."""
    cancelled: str | None = None
    walked: int | None = None
    """How far its release or its cancel has come."""
    windows: dict[str, Window]
    priority: int = 0
    share: str | None = None
    """Rounds with the same one count as one party where capacity is shared."""


class DueJob(Struct, array_like=True, gc=False):
    """A message to publish. It may be lost, late or doubled without harm."""

    kind: Kind
    index: int
    """-1 for the body."""
    number: int
    """Of its task, from 1."""
    queue: str
    name: str
    parent: str
    summary: str
    timeout: float | None = None
    soft_timeout: float | None = None


class Due(Struct, array_like=True):
    """The jobs of one round whose time has come."""

    round: str
    scope: str
    root: str
    body_name: str
    body_queue: str
    jobs: list[DueJob]


def job_id(round_id: str, index: int | None) -> str:
    return f"{round_id}-{job_field(index)}"


def task_id(job: str, number: int) -> str:
    """Workers discard an id that was once revoked, so a message that is sent anew has its own."""
    return job if number <= 1 else f"{job}.{number}"


def job_field(index: int | None) -> str:
    """Its field in the round's hash."""
    return "body" if index is None or index < 0 else str(index)


def place_of(job: str) -> tuple[str, str]:
    """Its round, and its field there."""
    round_id, _, field = job.rpartition("-")
    return round_id, field
