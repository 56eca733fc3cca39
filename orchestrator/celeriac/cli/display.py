"""Tables and the timeline, for a terminal or a pipe."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from celeriac.store.records import moment
from celeriac.store.schema import JobDoc
from celeriac.views.conversation import Page
from celeriac.views.format import (
    duration,
    most_telling,
    outcome,
    printable,
    progress_of,
    spent,
    tally,
    took,
    when,
)
from celeriac.views.timeline import Timeline
from celeriac_workers.text import shorten

_CALLS_SHOWN = 20
_MARKS = {
    "model": ("▓", "magenta"),
    "tool": ("█", "green"),
    "failed": ("x", "red"),
    "queued": ("·", "yellow"),
}


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 1000)


def say(text: str = "", style: str = "") -> None:
    _console().print(printable(text), style=style, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the last column is cut to fit."""
    cells = [[" ".join(printable(str(cell)).split()) for cell in row] for row in rows]
    table, console = Table(box=None, pad_edge=False), _console()
    widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
    widths[-1] = max(min(widths[-1], console.width - sum(widths[:-1]) - 2 * len(widths)), 1)
    for header, width in zip(headers, widths, strict=True):
        table.add_column(header, no_wrap=True, width=width)
    for row in cells:
        table.add_row(*map(Text, row))
    console.print(table)


def print_run(page: Page) -> None:
    run = page.run
    say(f"{run.id}  {run.agent}  {run.status}", "bold")
    say(f"Started {when(run.created)}; {progress_of(run) or f'{run.turn} turns'}; {spent(run.usage)}")
    for reason in page.why:
        say(reason, "yellow")
    _print_turns(page)
    _print_timeline(page.timeline)


def _print_turns(page: Page) -> None:
    run = page.run
    if page.code:
        say(f"\n{page.code}")
    if page.failed_items:
        print_table(["Item", "Run", "Reason"], ([one.item, one.id, one.reason] for one in page.failed_items))
    for turn in page.turns:
        if turn.asked:
            say(f"\n> {turn.asked}", "bold")
        about = filter(None, [spent(turn.job.usage) if turn.job.usage else None, turn.job.request_id])
        say(f"\n{turn.title}: {'; '.join(about) or tally(turn.calls) or 'no calls'}", "dim")
        if turn.said:
            say(turn.said)
        _print_calls(turn.calls)
        for program in filter(None, (page.programs.get(call.id) for call in turn.calls)):
            say(f"\nProgram {program.run.id}  {program.run.status}  {'; '.join(program.why)}", "bold")
            _print_turns(program)
    if page.unanswered:
        say(f"\n> {page.unanswered}", "bold")
    if len(page.turns) < run.turn:
        say(
            f"\nTurns {page.turns[0].number} to {page.turns[-1].number} of {run.turn}. --turn shows others.",
            "dim",
        )


def print_work(page: Page) -> None:
    say()
    _print_calls([call for turn in page.turns for call in turn.calls])
    _print_timeline(page.timeline)


def _print_calls(calls: list[JobDoc]) -> None:
    def row(job: JobDoc) -> list[object]:
        started = f"{moment(job.started):%H:%M:%S.%f}"[:-3] if job.started else ""
        return [job.id, outcome(job), job.worker or "", started, took(job), f"{job.name}({job.summary})"]

    if calls:
        shown = calls if len(calls) <= _CALLS_SHOWN else most_telling(calls)[:_CALLS_SHOWN]
        print_table(["Call", "Outcome", "Worker", "Start (UTC)", "Took", "Tool"], map(row, shown))
    if len(calls) > _CALLS_SHOWN:
        say(f"and {len(calls) - _CALLS_SHOWN:,} more; --json lists all", "dim")


def _print_timeline(timeline: Timeline) -> None:
    if not timeline.lanes:
        return
    console = _console()
    label = min(max(map(len, timeline.lanes)), 30)
    width = max(min(console.width, 100) - label - 3, 10)
    say()
    for worker, rows in timeline.lanes.items():
        for number, row in enumerate(rows):
            cells = [(" ", "")] * width
            for bar in row:
                queued, start, end = (
                    min(t * width // timeline.length, width - 1) for t in (bar.queued, bar.start, bar.end)
                )
                cells[queued:start] = [
                    _MARKS["queued"] if cell[0] == " " else cell for cell in cells[queued:start]
                ]
                cells[start : end + 1] = [_MARKS[bar.kind]] * (end + 1 - start)
            name = "" if number else shorten(printable(worker), label)
            console.print(Text.assemble(f"{name:{label}} |", *cells, "|"))
    legend = [part for kind, mark in _MARKS.items() for part in (mark, f" {kind}  ")]
    console.print(Text.assemble(" " * (label + 2), *legend, f"over {duration(timeline.length)}"))
