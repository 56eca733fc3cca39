"""The documents of runs, and what runs add to the engine's: the one list of their fields."""

import os
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from celeriac.claude.context import Memo
from celeriac.store.records import Decision, RunInfo, Usage
from celeriac_workers.engine.schema import Job, Limit, Round
from celeriac_workers.text import digest


class RunConfig(Struct, omit_defaults=True, kw_only=True, frozen=True):
    """How a run was set up. Its turns, routing and limits read this, and not the agent's present
    definition."""

    spec: str
    """The digest of its system prompt and tools."""
    model: str | None = None
    """None for a run from format 1, until its next turn."""
    params: str = "{}"
    """Messages API parameters, without secrets. As text, since Lua would change JSON that passed
    through it."""
    queue: str
    """Of its turns."""
    results_bytes: int
    unsafe: bool = False
    """It, or a sub-agent, has a tool that must not be repeated."""
    notify: str | None = None
    priority: int = 0
    share: str | None = None
    """Its tenant's digest."""
    limits: tuple[Limit, ...] = ()
    """On its turns."""
    own_system: bool = False
    own_tools: bool = False
    """It was given these in place of the agent's."""
    economy: bool = False
    program: bool = False
    """Its first message is code, which takes its turns."""


class Feed(Struct, omit_defaults=True, kw_only=True):
    """How a map starts its items. See `maps.lua`."""

    concurrency: int
    budget: dict[str, float]
    """Of each item."""
    grows: dict[str, float]
    """What each item adds to the map's budget."""
    digest: str
    """Of its prompts so far."""
    since: int = 0
    ended_since: int
    """When it began or was last resumed, and how many items have ended since."""
    visited: int | None = None
    retried: int | None = None
    """How far a cancel or a resume has come, among the open items and among the failed."""


class Batch(Struct, omit_defaults=True, kw_only=True):
    """A Message Batch. See `batches.lua`."""

    model: str
    betas: str
    agent: str
    tenant: str | None = None
    """Of its first request. All share the model, the betas and the secrets."""
    group: str = ""
    size: int = 0
    bytes: int = 0
    added: int = 0
    """When the last request was."""
    dropped: int = 0
    tried_at: int | None = None
    count: int | None = None
    """A request for a batch of so many went out then, and may have made one."""
    api_id: str | None = None


class RunDoc(RunInfo, omit_defaults=True, kw_only=True):
    config: RunConfig
    order: str
    """Its start, in microseconds."""
    round: str
    """Its newest."""
    call: str | None = None
    root: str | None = None
    depth: int = 0
    """For a sub-agent: the call that started it, the top-level run, and how far below that it is."""
    tags: list[str] = []
    """The indexes that its tenant and labels put it in."""
    trace_context: dict[str, str] | None = None
    paused: str | None = None
    stuck: str | None = None
    cancelling: str | None = None
    """Why it is paused; why it is running and yet does not move; why it is being cancelled."""
    reopens: bool = False
    """It got a message while it was being cancelled."""
    quarantined: bool = False
    """None of its calls may start until it is resumed."""
    rollbacks: int | None = None
    unread: float = 0
    """The size of its inbox, as a share of what a prompt may hold."""
    notices: int = 0
    notice: Literal["due", "sent"] | None = None
    """That a call asks for a decision. None again after each decision."""
    dearest: dict[str, float] | None = None
    """The most that one turn has cost, here or below."""
    has_line: bool = False
    """Jobs wait for room in its budget."""
    deleting: bool = False
    """It is removed as soon as it has stopped."""
    importer: str | None = None
    import_lapses: int | None = None
    removed: bool = False
    """With either, it and its sub-agents are out of sight."""
    task: str | None = None
    """The job of the `agent.s()` task that waits for it."""
    dropped_from: dict[str, bool] = {}
    """The rounds of batches that may yet bill it, or a run below, for a reply that nobody waits for."""
    copy: str | None = None
    recorded: bool = False
    """See `history.lua`. History may hold it, in this state or an earlier one."""
    never_ran: dict[str, int] = {}
    """For a program: by tool, the calls that might have changed something, and ended before they began."""
    feed: Feed | None = None
    item: int | None = None
    counted: str | None = None
    """For a map's item: its index, and what it is counted as there."""

    def info(self) -> RunInfo:
        return RunInfo(**{name: getattr(self, name) for name in RunInfo.__struct_fields__})


class RoundDoc(Round, omit_defaults=True, kw_only=True):
    memo: Memo | None = None
    """None while it is a draft."""
    reply_at: int = 0
    """Where in the log the reply is that opened it."""
    ungathered: bool = False
    """Its results are not in the log yet."""
    latest: dict[str, int] = {}
    """For each tool, its last call that succeeded."""
    counts: dict[str, int] = {}
    """Its calls, by `JobDoc.counted`."""
    stall: str | None = None
    """Why the sub-agent that paused last did so."""
    moved_at: int | None = None
    winds_down: Literal["to_read", "to_stop"] | None = None
    """After an interrupt: so that the next turn reads the message, or so that a sub-agent ends."""
    resumed: int | None = None
    revived: int | None = None
    interrupted: int | None = None
    """How far `resume.lua` and `interrupt.lua` have come."""
    decided: bool = False
    """Some of its calls have decisions."""
    batch: Batch | None = None


class DecisionDoc(Decision, frozen=True, omit_defaults=True):
    """Lua cannot tell a null from a value."""


class JobDoc(Job, omit_defaults=True, kw_only=True):
    """A call, a turn or a notice."""

    counted: str | None = None
    """What it means for its run's status. See `status.lua`."""
    reserved: bool = False
    """It holds a turn of the budget."""
    progress: str | None = None
    child: str | None = None
    decisions: list[DecisionDoc] = []
    usage: Usage | None = None
    request_id: str | None = None
    """The API's id for a turn's last request."""
    account: str | None = None
    paid: dict[str, float] | None = None
    """The account that a turn uses, and what it has taken from that one's buckets."""
    promised: str | None = None
    """The tenant of whose budget it holds a turn."""
    batch: str | None = None
    place: str | None = None
    facts: str | None = None
    """The round of the batch that a turn waits for, its place there, and what its request was built on."""
    replied: bool = False
    """It has what it waited for, as its value `reply`."""
    events_from: int | None = None
    serial: int | None = None
    reported: dict[str, float] | None = None
    """Of a turn's present attempt: where its events begin, how many reports it has made, and its usage
    so far."""


def share_of(tenant: str | None) -> str | None:
    return tenant and digest(tenant)[:20]


def tags_of(tenant: str | None, labels: Mapping[str, str]) -> list[str]:
    named = [*([[tenant]] if tenant else ()), *map(list, labels.items())]
    return [f"#{digest(msgspec.json.encode(name))[:20]}" for name in named]


def new_id() -> str:
    return os.urandom(8).hex()


def request_id(once: str | None) -> str:
    """Of a request that steers a run. Two with the same `once` act once."""
    return new_id() if once is None else digest(once)


def is_lasting_mark(field: str | bytes) -> bool:
    """In a run's hash: that of a request with a `once`, which is longer than any other field."""
    return len(field) > 16


read_job = msgspec.json.Decoder(JobDoc).decode
read_round = msgspec.json.Decoder(RoundDoc).decode
read_run = msgspec.json.Decoder(RunDoc).decode
