"""The ops of runs. Each is in the file of `lua/` that its name starts with.

One that takes a `request` is refused with `missing` if there is no such run.
"""

from typing import Literal

from msgspec import Struct

from celeriac.claude.context import Memo
from celeriac.store.records import Items, Status
from celeriac.store.schema import Batch, Feed, RunConfig, RunDoc
from celeriac_workers.engine.op import op
from celeriac_workers.engine.ops import ClaimRef, Grant
from celeriac_workers.engine.schema import Member


class NewRun(Struct, omit_defaults=True):
    agent: str
    prompt: str
    budget: dict[str, float]
    config: RunConfig
    trace_context: dict[str, str] | None = None
    tenant: str | None = None
    labels: dict[str, str] = {}
    tags: list[str] = []
    items: Items | None = None
    feed: Feed | None = None


class Taken(Struct):
    agent: str
    tenant: str | None = None
    is_map: bool = False
    context: bytes = b""


@op("start.run", new_work=True)
def start(
    *,
    id: str,
    run: NewRun,
    round: str,
    root_task: str | None,
    parent_task: str | None,
    spec: bytes,
    messages: list[bytes],
    context: bytes | None,
    unchecked: bool = False,
) -> Taken | None:
    """Refused with `busy` while a run of that id is being imported or removed, and with `history` if
    there is one, and the id is `unchecked` against it."""


@op("subagents.start")
def start_sub_agent(*, claim: ClaimRef, run: NewRun, round: str, spec: bytes, messages: list[bytes]) -> None:
    """Refused with `depth` or `exists`."""


@op("start.send")
def send(*, id: str, request: str, text: str, share: float, blocks: bytes, interrupt: bool) -> None:
    """Refused with `full` or `no_model`."""


@op("start.upgrade")
def upgrade(*, id: str, request: str, digest: str, unsafe: bool, spec: bytes) -> None:
    """Refused with `busy` or `no_model`."""


@op("tenants.set_budget")
def set_budget(*, share: str, name: str, per: str, budget: dict[str, float] | None) -> None: ...


@op("cancel.request")
def cancel(*, id: str, request: str, by: str | None) -> None: ...


@op("resume.request")
def resume(*, id: str, request: str, budget: dict[str, float]) -> None:
    """Refused with `unpriced`, or a reason that `budgets.py` lists."""


@op("approval.decide")
def decide(
    *,
    id: str,
    request: str,
    call: str,
    question: int | None,
    decision: str,
    by: str,
    reason: str | None,
    arguments: str | None,
    output: list[bytes],
    media: list[bytes],
) -> None:
    """Refused with `no_call` or `conflict`."""


class State(Struct):
    now: int
    still_since: int | None = None
    """Set if it is `running`, and yet none of its jobs is."""
    doc: bytes = b""
    answer: bytes = b""


@op("status.read")
def state(*, id: str, with_answer: bool) -> State:
    """Refused with `missing`."""


@op("status.explain")
def explain(*, id: str, still_since: int, reason: str | None) -> None: ...


class TurnGrant(Grant, kw_only=True):
    config: RunConfig
    turn: int
    memo: Memo
    waited: int
    """Since the reply that opened its round."""
    created: int
    watched: bool = False
    facts: dict[str, str] = {}
    """See `accounts.lua`."""
    sent_with: str | None = None
    """The facts that the request was built on, to which `reply` is the result."""
    log_length: int
    log: list[bytes] = []
    """From `memo.context_at` on, unless that is a lot."""
    inbox: list[bytes] = []
    calls: int | None = None
    """The size of its round, if the results are not in the log yet."""
    plan: bytes = b""
    state: bytes = b""
    """Of a program."""
    docs: list[bytes] = []
    outputs: list[bytes] = []
    """Of those calls, unless they are many or large."""


class Report(Struct, omit_defaults=True):
    """A turn's usage so far, and the events that no earlier report carried."""

    serial: int
    usage: dict[str, float]
    events: list[str] = []
    request_id: str | None = None


@op("turn.configure")
def configure(*, claim: ClaimRef, model: str, params: str) -> None: ...


@op("turn.append")
def append(
    *, claim: ClaimRef, at: int, inbox: int, message: bytes, excerpts: dict[str, str] | None
) -> None: ...


@op("turn.stream")
def stream(*, claim: ClaimRef, report: Report) -> None: ...


@op("turn.commit")
def commit(
    *,
    claim: ClaimRef,
    report: Report,
    round: str,
    calls: int,
    log_length: int,
    memo: Memo,
    stop_reason: str | None,
    messages: list[bytes],
    plan: bytes | None,
    state: bytes | None,
    excerpts: dict[str, str] | None,
    pack_events: bool,
    answer: bytes | None,
    failure: str | None,
) -> None: ...


@op("turn.revise")
def revise(*, claim: ClaimRef, memo: Memo) -> None: ...


@op("turn.stop")
def stop(*, claim: ClaimRef, status: Literal["paused", "failed"], reason: str) -> None: ...


@op("accounts.cool_down")
def cool_down(*, claim: ClaimRef, model: str, account: str, delay: float) -> None: ...


class Bucket(Struct):
    """One of the API's limits a minute, and a first guess at what a request takes from it."""

    limit: float
    remaining: float
    guess: float


@op("accounts.observe")
def observe(
    *, claim: ClaimRef, model: str, account: str, answered: bool, limits: dict[str, Bucket]
) -> None: ...


@op("accounts.enter")
def enter_account(*, claim: ClaimRef, account: str) -> bool: ...


@op("accounts.learn")
def learn(*, model: str, address: str, facts: str) -> None: ...


@op("turn.progress")
def progress(*, claim: ClaimRef, message: str) -> None: ...


class Pruned(Struct):
    seen: int
    pruned: int = 0
    kept: int = 0


@op("prune.batch")
def prune(*, age: float, status: str | None, skip: int) -> Pruned: ...


@op("prune.among")
def prune_among(*, ids: list[str], age: float, status: str | None) -> Pruned: ...


@op("prune.delete")
def delete(*, id: str, in_history: bool) -> Pruned:
    """`seen` while it is still there. Refused with `sub_agent`."""


class Importer(Struct):
    root: str
    token: str


@op("imports.begin", new_work=True)
def begin_import(
    *, importer: Importer, run: RunDoc, spec: bytes, context: bytes | None, takes_over: bool
) -> None:
    """Refused with `exists`, `busy` or `deleted`. The steps below are then refused with `abandoned`."""


@op("imports.add_child", new_work=True)
def import_child(*, importer: Importer, id: str, run: RunDoc, spec: bytes) -> None:
    """Refused with `exists`."""


@op("imports.add_items", new_work=True)
def import_items(*, importer: Importer, id: str, key: str, at: int, items: list[bytes]) -> None: ...


@op("imports.add_round", new_work=True)
def import_round(*, importer: Importer, id: str, at: int, round: str, doc: bytes) -> None:
    """Refused with `round_exists`."""


@op("imports.add_fields", new_work=True)
def import_fields(
    *, importer: Importer, key: str, subject: str, fields: list[str], values: list[bytes]
) -> None: ...


@op("imports.show", new_work=True)
def show_imported(*, importer: Importer, id: str, ended_at: int | None) -> None: ...


@op("imports.give_up")
def give_up_import(*, importer: Importer) -> None: ...


@op("imports.revive")
def revive(*, id: str) -> None: ...


@op("maps.add", new_work=True)
def add_items(*, id: str, at: int, prompts: list[bytes], before: str, after: str, last: bool) -> None:
    """Refused with `differs` or `cancelled`."""


class Item(Struct):
    """With no id, it has not started."""

    id: str | None = None
    status: Status = Status.WAITING
    reason: str = ""


class ItemsRead(Struct):
    items: list[Item]
    answers: list[bytes] = []


@op("maps.read")
def read_items(*, id: str, indexes: list[int]) -> ItemsRead: ...


@op("tasks.wait")
def wait_for_run(*, claim: ClaimRef, id: str) -> None: ...


class BatchGrant(Grant, kw_only=True):
    batch: Batch
    now: int


@op("batches.add")
def add_request(
    *, claim: ClaimRef, group: str, facts: str, request: bytes, round: str, batch: Batch, member: Member
) -> None:
    """The last three are for a new batch, if the group has none with room."""


@op("batches.try")
def try_batch(*, claim: ClaimRef, count: int | None) -> None:
    """This and the next two are refused with `stale`."""


@op("batches.record")
def record_batch(*, claim: ClaimRef, api_id: str) -> None: ...


@op("batches.deliver")
def deliver(
    *, claim: ClaimRef, places: list[int], usages: list[dict[str, float]], replies: list[bytes]
) -> None: ...


class Copying(Struct):
    now: int
    passed: int
    """So many cannot be copied now."""
    taken: list[tuple[str, int]] = []
    """Each root, and when it ended."""


@op("history.take")
def take_ended(*, token: str, skip: int) -> Copying: ...


@op("history.confirm")
def confirm_copies(*, token: str, ids: list[str], after: float) -> None: ...


@op("history.rest")
def rest_mover(*, left: int, retain_in: float | None) -> None: ...


@op("history.prune")
def prune_recorded(*, ids: list[str]) -> Pruned: ...


@op("history.forgot")
def clear_forgotten(*, ids: list[str], at: int) -> None: ...
