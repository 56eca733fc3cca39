"""A lane per worker, with bars for model time, queue wait and tool time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from celeriac.store.schema import JobDoc
from celeriac_workers.engine.schema import Kind

_MOST_ROWS = 6


@dataclass
class Bar:
    kind: Literal["model", "tool", "failed"]
    label: str
    queued: int
    start: int
    end: int
    """Milliseconds from the timeline's start."""
    count: int = 1
    """Above one where calls are too many or too short to draw apart."""


@dataclass
class Timeline:
    length: int
    lanes: dict[str, list[list[Bar]]]
    """For each worker, rows of bars that do not overlap."""


def timeline(jobs: Iterable[JobDoc], now: int) -> Timeline:
    spans = []
    for job in jobs:
        end = now if job.state == "running" else job.left or job.ended
        if job.worker and job.started and end:
            spans.append((min(job.sent or job.started, job.started), job.started, end, job))
    origin = min((span[0] for span in spans), default=0)
    length = max((span[2] - origin for span in spans), default=0) or 1
    lanes: dict[str, list[list[Bar]]] = defaultdict(list)
    for queued, start, end, job in sorted(spans, key=lambda span: span[1:3]):
        bar = Bar(
            "failed" if job.failure else "tool", job.name, queued - origin, start - origin, end - origin
        )
        if job.kind is Kind.TURN:
            bar.kind, bar.label = "model", "Claude"
        _place(lanes[job.worker or ""], bar, length / 100)
    return Timeline(length, dict(sorted(lanes.items())))


def _place(rows: list[list[Bar]], bar: Bar, smallest: float) -> None:
    row = next((row for row in rows if row[-1].end <= bar.start), None)
    if row is None and len(rows) < _MOST_ROWS:
        return rows.append([bar])
    row = row or min(rows, key=lambda row: row[-1].end)
    last = row[-1]
    too_small = bar.end - last.start < smallest and (last.kind == "model") == (bar.kind == "model")
    if last.end > bar.start or too_small:
        last.end, last.count = max(last.end, bar.end), last.count + 1
        last.kind = "failed" if bar.kind == "failed" else last.kind
    else:
        row.append(bar)
