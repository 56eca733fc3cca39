"""Following a run in a terminal. In a pipe, stdout gets only the answer, and the rest goes to stderr."""

import asyncio
import contextlib
import json
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
import pydantic_core
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from celeriac import events
from celeriac.cli.target import Target
from celeriac.errors import Conflict
from celeriac.runs import reasons as run_reasons
from celeriac.runs import waiting
from celeriac.runs.run import Run
from celeriac.store.records import RunInfo, Status
from celeriac.views.format import printable, progress, progress_of, spent
from celeriac_workers.loops import engine_loop

_EXIT_CODES = {Status.DONE: 0, Status.FAILED: 1, Status.PAUSED: 3, Status.CANCELLED: 4}
_QUIET, _TELL_EVERY = 1.0, 10


def follow(target: Target, run: Run[Any], as_json: bool, alone: bool) -> int:
    """Returns the exit code. `alone`: the run's only worker ends with this command."""
    if info := attend(target, run, as_json, alone, target.command("watch", run.id)):
        answer = pydantic_core.to_jsonable_python(run.result()) if info.status == Status.DONE else None
        if as_json:
            about = {"type": "result", "run": run.id, "status": info.status, "reason": info.reason}
            click.echo(json.dumps(about | {"result": answer}))
        elif info.status == Status.DONE and not sys.stdout.isatty():
            click.echo(printable(answer if isinstance(answer, str) else json.dumps(answer)))
    return conclude(target, info)


def attend(target: Target, run: Run[Any], as_json: bool, alone: bool, way_back: str) -> RunInfo | None:
    """Until the run stops moving. None if the person left first."""
    store, view, seen = target.app.store.patient, _View(run), 0
    same = waiting.SameRun()
    view.note(f"Run {run.id}")
    try:
        while True:
            try:
                batch = engine_loop.wait(
                    asyncio.wait_for(
                        waiting.next_events(store, waiting.Cursor(run.id, seen), same, True), _QUIET
                    )
                )
            except TimeoutError:
                view.explain(
                    engine_loop.wait(
                        run_reasons.why_waiting(store, engine_loop.wait(store.runs.get(run.id)))
                    ),
                    target,
                )
                continue
            if batch:
                seen = batch[-1].id
                with _uninterrupted():
                    for event in batch:
                        click.echo(event.to_json()) if as_json else view.show(event)
            elif (info := run.info()).status in _EXIT_CODES:
                view.clear()
                return info
    except KeyboardInterrupt:
        fate = "It is stored, and goes on when a worker is back" if alone else "It goes on"
        view.note(
            f"\nLeft run {run.id}. {fate}.\n  Reattach: {way_back}\n"
            f"  Cancel:   {target.command('cancel', run.id)}"
        )
        if alone and run.status == Status.RUNNING:
            view.note(
                "Work under way ends first. Ctrl-C again abandons it, and a call's outcome is then unknown."
            )
        return None


def conclude(target: Target, info: RunInfo | None) -> int:
    """Say how it went, and give the exit code."""
    if info is None:
        return 130
    lines = [progress_of(info), f"{info.status.capitalize()}: {info.reason or spent(info.usage)}"]
    if info.status in (Status.PAUSED, Status.FAILED):
        lines.append(f"  Continue: {target.command('resume', info.id)}")
    click.secho(printable("\n".join(filter(None, lines))), err=True, dim=True)
    return _EXIT_CODES[info.status]


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect after the block. A progress bar that is half started cannot be stopped."""
    pressed: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        signal.raise_signal(signal.SIGINT)


class _View:
    def __init__(self, run: Run[Any]) -> None:
        self._run, self._console = run, Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bar: Progress | None = None
        self._calls = self._ended = self._failed = 0
        self._names: dict[str, None] = {}
        self._reply_open = self._mid_line = False
        self._text: list[str] = []
        self._explained: list[str] = []
        self._told_at = time.monotonic()

    def note(self, text: str) -> None:
        self.clear()
        self._console.print(printable(text), style="dim", soft_wrap=True)

    def show(self, event: events.Event) -> None:
        match event:
            case events.Text():
                self._reply_open = True
                self._write(event.text)
            case events.Discarded():
                self._calls = self._ended = self._failed = 0
                self._names, self._text = {}, []
                self.note("[That reply was discarded.]")
            case events.Message():
                self.note(f"> {event.text}")
            case events.Reply():
                self._reply_open, self._calls = False, event.calls
                if event.calls and self._text:
                    self.note("".join(self._text))
                self._text = []
                self._count()
            case events.CallQueued():
                self._names[event.name] = None
                self._reply_open = not self._calls
            case events.CallEnded():
                self._ended, self._failed = self._ended + 1, self._failed + bool(event.failure)
                self._count()
            case events.ItemEnded():
                self._show_items(event)
            case events.CallStarted():
                self._count()
            case events.CallProgress():
                self._count(f": {event.message}")

    def explain(self, reasons: list[str], target: Target) -> None:
        """Nothing has happened for a while: say why, and ask if it is for a person to say."""
        if reasons != self._explained:
            for reason in reasons:
                self.note(f"Waiting. {reason}")
        asked = [call for call in self._run.pending() if call.why != "deferred"] if reasons else []
        for call in asked:
            question = f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}"
            if sys.stdin.isatty() and sys.stderr.isatty():
                self._ask(
                    call.id,
                    question
                    + (" may have run already. Run it again?" if call.why == "lost" else ". Approve?"),
                )
            elif reasons != self._explained:
                self.note(f"  {question}\n  {target.command('approve', self._run.id, call.id)}")
        self._explained = reasons

    def _ask(self, call_id: str, question: str) -> None:
        self.clear()
        try:
            if click.confirm(printable(question), default=None, err=True):
                self._run.approve(call_id)
            else:
                self._run.deny(
                    call_id, click.prompt("Reason, for Claude", default="", show_default=False, err=True)
                )
        except Conflict as conflict:
            self.note(str(conflict))
        except click.Abort:
            raise KeyboardInterrupt from None

    def _write(self, text: str) -> None:
        if not sys.stdout.isatty():
            return self._text.append(text)
        self._stop_bar()
        click.echo(printable(text), nl=False)
        self._mid_line = not text.endswith("\n")

    def _count(self, detail: str = "") -> None:
        if self._reply_open or not self._calls:
            return
        names = ", ".join(list(self._names)[:5])
        if self._ended >= self._calls:
            failed = f", {self._failed:,} failed" if self._failed else ""
            self.note(f"  {self._calls:,} call{'s' * (self._calls > 1)}{failed}: {names}")
            self._calls = self._ended = self._failed = 0
            self._names = {}
        elif self._console.is_terminal:
            self._draw_bar(self._ended, self._calls, names + detail)

    def _show_items(self, event: events.ItemEnded) -> None:
        text = progress(event.done, event.failed, event.total, event.usd, event.seconds_left)
        if self._console.is_terminal:
            self._draw_bar(event.done + event.failed, event.total, text)
        elif time.monotonic() > self._told_at + _TELL_EVERY:
            self._told_at = time.monotonic()
            self.note(text)

    def _draw_bar(self, completed: int, total: int, text: str) -> None:
        if not self._bar:
            self.clear()
            label = TextColumn("{task.description}", markup=False)
            columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label)
            self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task("", total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], total=total, completed=completed, description=printable(text))

    def _stop_bar(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def clear(self) -> None:
        self._stop_bar()
        if self._mid_line:
            click.echo()
        self._mid_line = False
