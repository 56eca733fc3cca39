"""A lane per worker, with bars for model time, queue wait and tool time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from celeriac.store.schema import JobDoc
from celeriac_workers.engine.schema import Kind

_MOST_ROWS = 6
_MOST_FAILURES = 200
_KINDS = ("model", "tool", "failed")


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
    """For each worker, rows of bars. A row holds one kind."""


def timeline(jobs: Iterable[JobDoc], now: int) -> Timeline:
    spans = []
    for job in jobs:
        end = now if job.state == "running" else job.left or job.ended
        if job.worker and job.started and end:
            spans.append((min(job.sent or job.started, job.started), job.started, end, job))
    origin = min((span[0] for span in spans), default=0)
    length = max((span[2] - origin for span in spans), default=0) or 1
    rows: dict[tuple[str, int], list[list[Bar]]] = defaultdict(list)
    for queued, start, end, job in sorted(spans, key=lambda span: span[1:3]):
        has_failed = job.failure not in (None, "denied", "cancelled")
        bar = Bar(
            "failed" if has_failed else "tool",
            job.name,
            queued - origin,
            start - origin,
            end - origin,
        )
        if job.kind is Kind.TURN:
            bar.kind, bar.label = "model", "Claude"
        _place(rows[job.worker or "", _KINDS.index(bar.kind)], bar, length / 100)
    lanes: dict[str, list[list[Bar]]] = defaultdict(list)
    for (worker, _), of_one_kind in sorted(rows.items()):
        lanes[worker] += of_one_kind
    return Timeline(length, dict(lanes))


def _place(rows: list[list[Bar]], bar: Bar, smallest: float) -> None:
    """Among bars of its own kind, so that joining two never changes what either says."""
    stands_alone = bar.kind == "failed" and sum(map(len, rows)) < _MOST_FAILURES
    row = next((row for row in rows if row[-1].end + smallest * stands_alone <= bar.start), None)
    if row is None and len(rows) < _MOST_ROWS * (1 + stands_alone):
        return rows.append([bar])
    row = row or min(rows, key=lambda row: row[-1].end)
    last = row[-1]
    if not stands_alone and (last.end > bar.start or bar.end - last.start < smallest):
        last.end, last.count = max(last.end, bar.end), last.count + 1
        last.label = last.label if last.label == bar.label else "several tools"
    else:
        row.append(bar)
