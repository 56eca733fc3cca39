"""A page of a run's turns: what was said, what was called, and what it cost."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import msgspec

from celeriac.errors import NotFound
from celeriac.programs import tool as run_code
from celeriac.programs.record import Stage, stages
from celeriac.runs import reasons
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc, RunDoc
from celeriac.views.timeline import Timeline, timeline

TURNS_PER_PAGE = _FAILED_SHOWN = 20
_PROGRAMS_SHOWN = 3


@dataclass
class Turn:
    number: int
    asked: str
    """What a person wrote before it."""
    blocks: list[dict[str, Any]]
    """Claude's reply."""
    job: JobDoc
    calls: list[JobDoc]
    stage: Stage | None = None
    """In a program."""

    @property
    def title(self) -> str:
        if not self.stage:
            return f"Turn {self.number}"
        return f"Stage {self.number}, to " + (f"line {self.stage.line}" if self.stage.line else "the end")

    @property
    def said(self) -> str:
        return _text(self.blocks)


@dataclass
class Page:
    run: RunDoc
    why: list[str]
    turns: list[Turn]
    unanswered: str
    """What a person wrote that no stored reply follows yet."""
    timeline: Timeline
    newest_calls: list[JobDoc] | None
    """If the page reaches the run's newest turn."""
    now: int
    failed_items: list[RunDoc]
    """The first few, of a map."""
    code: str = ""
    """Of a program, with numbers, and a mark where it waits."""
    programs: "dict[str, Page]" = field(default_factory=dict)
    """By their calls: the newest few that its turns have started."""


async def load(store: RunStore, run_id: str, last: int | None = None) -> Page:
    """The turns up to `last`, or the newest."""
    run = (await reasons.state(store, run_id)).run
    last = run.turn if last is None else min(max(last, 1), run.turn)
    first = max(last - TURNS_PER_PAGE, 0)
    rounds = await store.calls.whole_rounds(await store.calls.round_ids(run_id, first, last + 1))
    newest, start = last == run.turn, rounds[0][0].reply_at
    stored = await store.runs.log(run_id, start, None if newest else rounds[-1].round.reply_at + 1)
    inbox = await store.runs.inbox(run_id)
    log = [msgspec.json.decode(message) for message in stored]

    def blocks(role: str, begin: int, end: int) -> list[dict[str, Any]]:
        return [
            block for m in log[begin - start : end - start] if m["role"] == role for block in m["content"]
        ]

    ends = [record.reply_at for record, _, _ in rounds[1:]] + [start + len(log)]
    turns = [
        Turn(
            first + at,
            _text(blocks("user", rounds[at - 1][0].reply_at, record.reply_at)),
            blocks("assistant", record.reply_at, ends[at]),
            rounds[at - 1][2],
            calls,
        )
        for at, (record, calls, _) in enumerate(rounds)
        if at
    ]
    unread = [
        _text(blocks("user", rounds[-1][0].reply_at, ends[-1])),
        *(_text(msgspec.json.decode(sent)) for sent in inbox),
    ]
    jobs = [job for turn in turns for job in (turn.job, *turn.calls)] + [rounds[-1][2]] * newest
    now = store.now
    unanswered = "\n\n".join(filter(None, unread)) if newest else ""
    why = await reasons.why_waiting(store, run, rounds[-1] if newest else None)
    failed = await store.maps.failed_items(run_id, _FAILED_SHOWN) if run.items else []
    page = Page(
        run, why, turns, unanswered, timeline(jobs, now), rounds[-1].calls if newest else None, now, failed
    )
    if run.config.program:
        await _add_code(store, page, [whole.round.id for whole in rounds], first)
    for call in [job for job in jobs if job.child and job.name == run_code.NAME][-_PROGRAMS_SHOWN:]:
        with contextlib.suppress(NotFound):  # A fork's past programs belong to the original.
            page.programs[call.id] = await load(store, call.child or "")
    return page


async def _add_code(store: RunStore, page: Page, rounds: list[str], first: int) -> None:
    run = page.run
    known = dict(await stages(store, run.id, first, first + len(rounds)))
    for turn, round_id in zip(page.turns, rounds[1:], strict=True):
        turn.asked, turn.stage = "", known.get(round_id, Stage())
    waits_at = known[run.round].line if run.round in known and not run.status.has_ended else 0
    [message] = await store.runs.log(run.id)
    lines = enumerate(_text(msgspec.json.decode(message)["content"]).split("\n"), 1)
    page.unanswered = ""
    page.code = "\n".join(f"{'→' if number == waits_at else ' '}{number:3} {line}" for number, line in lines)


async def streaming_text(store: RunStore, run_id: str) -> str:
    """The reply that is being written."""
    pieces: list[str] = []
    end = await store.runs.count_events(run_id)
    for step in (50, 500, 2000, 2000, 2000):
        first = max(end - step, 0)
        for event in reversed(await store.runs.events(run_id, first, end - first) if end else []):
            if event.type in ("reply", "discarded"):
                return "".join(reversed(pieces))
            pieces += [event.text] if event.type == "text" else []
        end = first
    return "…" * bool(end and pieces) + "".join(reversed(pieces))


def _text(blocks: list[dict[str, Any]]) -> str:
    silent = ("tool_use", "tool_result", "thinking", "redacted_thinking", "search_result")
    return "\n".join(
        block.get("text") or f"[{block['type']}]" for block in blocks if block["type"] not in silent
    )
