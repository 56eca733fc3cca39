"""An export: JSON Lines, with a header and then one run a line, parents first.

It has a schema of its own, which holds what happened and what is still asked for. Claims, limits,
windows, timers and counts belong to one Redis, and are worked out again on import.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from celeriac.claude.context import Memo
from celeriac.store.records import Items, Status, Usage
from celeriac.store.schema import DecisionDoc, Feed, RunConfig, RunDoc
from celeriac_workers.engine.schema import Fallback, Limit, Recall

FORMAT, VERSION = "celeriac-run", 2


class Header(Struct):
    format: str
    version: int
    runs: int


class ExportedJob(Struct, omit_defaults=True, kw_only=True, gc=False):
    name: str
    queue: str = ""
    summary: str = ""
    shape: str | None = None
    safe: bool = False
    read_only: bool = False
    needs_approval: bool = False
    wants_context: bool = False
    delegates: bool = False
    reviewed: bool = False
    ask_if_lost: bool = False
    timeout: float | None = None
    soft_timeout: float | None = None
    retries: int = 0
    limits: tuple[Limit, ...] = ()
    invalid: str | None = None

    state: Literal["idle", "held", "queued", "running", "waiting", "done"]
    why: str | None = None
    note: str | None = None
    cleared: bool = False
    in_review: bool = False
    fails: bool = False
    question: int = 0
    decisions: list[DecisionDoc] = []
    due: int | None = None
    fallback: Fallback | None = None
    recalled: Recall | None = None
    child: str | None = None
    progress: str | None = None

    worker: str | None = None
    task: str | None = None
    sends: int = 0
    attempt: int = 0
    failures: int = 0
    losses: int = 0
    created: int
    sent: int | None = None
    started: int | None = None
    left: int | None = None
    ended: int | None = None
    usage: Usage | None = None
    request_id: str | None = None

    failure: str | None = None
    input: str = ""
    output: str = ""
    attachments: str = ""
    traceback: str = ""


class ExportedRound(Struct, omit_defaults=True, kw_only=True, gc=False):
    id: str
    root: str
    parent: str | None = None
    memo: Memo
    reply_at: int = 0
    ungathered: bool = False
    plan: str = ""
    answer: str = ""
    calls: list[ExportedJob] = []
    turn: ExportedJob


class RunFacts(Struct, omit_defaults=True, kw_only=True, gc=False):
    id: str
    agent: str
    status: Status
    reason: str | None = None
    asks: bool = False
    prompt: str
    created: int
    updated: int
    order: str
    usage: Usage
    budget: dict[str, float]
    dearest: dict[str, float] | None = None
    config: RunConfig
    parent: str | None = None
    call: str | None = None
    tenant: str | None = None
    labels: dict[str, str] = {}
    trace_context: dict[str, str] | None = None
    paused: str | None = None
    quarantined: bool = False
    cancelling: str | None = None
    reopens: bool = False
    unread: float = 0
    notices: int = 0
    items: Items | None = None
    feed: Feed | None = None
    item: int | None = None


class ExportedRun(Struct, omit_defaults=True, kw_only=True, gc=False):
    run: RunFacts
    spec: msgspec.Raw
    context: str = ""
    """Only the first run has it. Those below share it."""
    log: list[msgspec.Raw]
    inbox: list[msgspec.Raw] = []
    events: list[msgspec.Raw] = []
    rounds: list[ExportedRound]
    marks: list[str] = []
    """Of the requests that must not act twice, such as messages with an id."""
    prompts: list[str] = []
    """Of a map's items that have not started."""

    def doc(self) -> RunDoc:
        return RunDoc(**msgspec.structs.asdict(self.run), round=self.rounds[-1].id, turn=len(self.rounds) - 1)
