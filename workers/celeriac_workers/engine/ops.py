"""The engine's ops. Each is in the file of `lua/ops/` that its name starts with."""

from typing import Any, Literal

from msgspec import Raw, Struct

from celeriac_workers.engine.op import op
from celeriac_workers.engine.schema import Due, Fallback, Kind, Member

Command = tuple[str | int | float, ...]
"""A Redis command whose key, without the prefix, comes second."""


class ClaimRef(Struct, frozen=True, gc=False):
    """What a guarded write must show."""

    job: str
    token: str


class Grant(Struct, kw_only=True):
    scope: str
    name: str
    kind: Kind = Kind.CALL
    attempt: int = 0
    failures: int = 0
    safe: bool = False
    needs_approval: bool = False
    cleared: bool = False
    in_review: bool = False
    shape: str | None = None
    agent: str | None = None
    own_tools: bool = False
    """Its run was given tools in place of the agent's."""
    tenant: str | None = None
    labels: dict[str, str] = {}
    trace_context: dict[str, str] | None = None
    input: bytes = b""
    context: bytes = b""
    reply: bytes = b""
    """What it has waited for: a batch's result, or a run's outcome."""


@op("arrive.check")
def arrive(
    *, format: int, durable: bool, promoted: bool, run_id: str | None, node: str | None, changed: bool
) -> None:
    """Refused with `format` if the data is newer. `changed` stands in for a `run_id` that is hidden."""


@op("open.round")
def open_round(
    *, claim: ClaimRef, round: str, body: Member, members: list[Member], inputs: list[bytes], early: bool
) -> None:
    """`early` members go out at once. The others wait for the round to be sealed."""


@op("open.alone", new_work=True)
def open_alone(*, round: str, scope: str, member: Member, input: bytes, delay: float) -> None:
    """A job in a round of its own, unless that is there already."""


class Granted(Struct, array_like=True, gc=False):
    job: str
    kind: Kind
    grant: Raw
    """A `Grant`, or the subclass that the layer above has for this kind."""
    blob_names: tuple[str | int, ...] = ()


class Claimed(Struct):
    granted: Granted
    blobs: list[bytes] = []


@op("claim.take")
def claim(*, job: str, token: str, worker: str, task: str) -> Claimed | None:
    """None if the job is not there to take: the message was late or doubled."""


class FreeSlots(Struct):
    queues: list[str]
    """As lists in Redis: each after the prefix of its kind."""
    room: int


class Taking(Struct, array_like=True, gc=False):
    queue: str
    token: str
    has_message: bool
    granted: Granted | None = None
    due: Due | None = None


class Fetched(Struct):
    taken: list[Taking] = []
    more: list[str] = []
    """The queues that may hold more."""
    blobs: list[bytes] = []


@op("fetch.take")
def fetch(
    *,
    claimant: str,
    worker: str,
    serial: int,
    slots: list[FreeSlots],
    keep: int,
    only_pop: bool,
    turn_prefix: str,
    call_prefix: str,
    serves: str | None,
) -> Fetched:
    """Jobs that this batch made due are claimed too, if they are at most `keep`."""


@op("fetch.started")
def task_started(*, token: str) -> None: ...


@op("fetch.release")
def release_message(*, token: str, put_back: bool) -> None: ...


@op("claim.decline")
def decline(*, job: str) -> None: ...


@op("claim.confirm")
def confirm(*, claim: ClaimRef) -> None:
    """Refused with `stale`."""


@op("claim.revoke")
def revoke(*, job: str) -> None: ...


@op("settle.store_piece")
def store_piece(*, claim: ClaimRef, value: Literal["out", "media"], number: int, piece: bytes) -> None: ...


@op("settle.returned")
def returned(
    *, token: str, output: bytes, output_size: int, media: bytes | None, media_size: int | None
) -> None:
    """`output` and `media` are first pieces."""


@op("settle.failed")
def failed(*, token: str, failure: str, retry: bool, error: bytes, traceback: bytes | None) -> None: ...


@op("settle.again")
def again(*, token: str, delay: float, note: str, counts: bool, new_input: bytes | None) -> None: ...


@op("settle.wait")
def wait(*, token: str, why: str, delay: float | None, fallback: Fallback | None) -> None: ...


@op("settle.cleared")
def cleared(*, token: str) -> None: ...


@op("settle.lost")
def lost(*, token: str) -> None: ...


class Beat(Struct):
    stale: list[str] = []
    subscribed: bool = True


@op("beat.send")
def beat(
    *,
    claimant: str,
    cannot_subscribe: bool,
    about: bytes | None = None,
    tokens: dict[str, str] | None = None,
    serial: int | None = None,
    shortcuts: dict[str, bool] | None = None,
) -> Beat:
    """With `tokens`, also reconciles claims. A token's job is "" while its claim is on the way in or out."""


@op("beat.retire")
def retire(*, claimant: str) -> None: ...


class Fleet(Struct):
    about: list[bytes] = []


@op("beat.fleet")
def fleet() -> Fleet: ...


class Survey(Struct):
    wait: float
    """Seconds until the next."""
    elected: bool = False
    overdue: list[str] = []


@op("rescue.survey")
def survey(*, claimant: str, upkeep: dict[str, Any]) -> Survey:
    """`upkeep` is for the layer above."""


@op("rescue.resend")
def resend(*, queue: str) -> None: ...


@op("chores.fire")
def fire(*, name: str) -> None: ...


@op("broker.push")
def push(*, queue: str, messages: list[bytes]) -> None: ...


class Depth(Struct):
    depth: int


@op("broker.depth")
def depth(*, queue: str) -> Depth: ...


@op("shortcuts.offer")
def offer(*, name: str, messages: list[bytes]) -> Literal["taken", "full", "closed"]: ...


@op("shortcuts.depth")
def shortcut_depth(*, queue: str, alone: bool) -> Depth: ...


@op("broker.broadcast")
def broadcast(*, channel: str, message: bytes) -> None: ...


class Snapshot(Struct):
    now: int
    counts: list[int] = []
    """How many of `found` each command gave, for as many commands as were run."""
    found: list[bytes] = []


@op("read.commands")
def read(*, commands: list[Command], together: int, cut: int | None, prefix: str | None) -> Snapshot: ...


class Keys(Struct):
    cursor: str
    keys: list[str] = []


@op("read.keys")
def scan(*, cursor: str, prefix: str | None) -> Keys: ...


class Replication(Struct):
    info: bytes = b""


@op("read.replication")
def replication(*, write: bool) -> Replication:
    """That section of INFO. With `write`, there is also something new for replicas to confirm."""


@op("read.ping")
def ping() -> None: ...


class Cell(Struct, omit_defaults=True, frozen=True):
    """A field of a hash or a member of a sorted set, and what it holds. With no field, the whole key."""

    key: str
    subject: str | None = None
    field: str | None = None
    value: str | float | bool | None = None


ANY = True
"""As a cell's value: it exists."""


@op("mend.check")
def mend(*, seen: list[Cell], writes: list[Cell], chore: str | None) -> bool:
    """Whether the cells are still as `seen`. If so, `writes` are made and `chore` is run."""
