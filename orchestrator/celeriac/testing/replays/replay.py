"""Running a recorded run again, and saying where it first differs."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from celeriac.app import Celeriac
from celeriac.builtins.sleep import WAKING
from celeriac.errors import Conflict, InvalidInput
from celeriac.local.redis import private_redis
from celeriac.programs import tool as run_code
from celeriac.registry import Registry
from celeriac.runs.run import Run
from celeriac.store.budgets import Budget
from celeriac.store.calls import question_id
from celeriac.store.export_format import ExportedJob, ExportedRun
from celeriac.testing.replays.recording import (
    RecordedModel,
    RecordedTools,
    Recording,
    call_of,
    key_of,
    outcome_of,
    was_edited,
)
from celeriac.testing.replays.twin import make_twin
from celeriac.testing.server import ScriptedClaude
from celeriac.testing.waiting import wait_until
from celeriac_workers.celery.pool.embedded import embedded_worker
from celeriac_workers.engine.schema import job_id

_ENDLESS = 10**12


@dataclass(frozen=True)
class Difference:
    run_id: str
    """Of the recorded run, or of one of its sub-agents."""
    turn: int
    what: str
    """`calls`, `outcome of TOOL(ARGUMENTS)` or `answer`."""
    recorded: Any
    now: Any


@dataclass(frozen=True)
class Replay:
    difference: Difference | None
    """The first."""
    answer: Any
    """As JSON data. None if the run gave none."""
    export: str
    """Of the new run."""


def replay(
    source: Run[Any] | str | Path,
    app: Celeriac | None = None,
    *,
    tools: Literal["live", "recorded"] = "live",
    timeout: float = 600,
) -> Replay:
    """Play a run's replies against today's tools, which really run. With `tools="recorded"`, ask today's
    model with today's prompt, and answer its calls from the recording.

    `source` is a run, or an export or its file, which needs the `app`.
    """
    registry = app.registry if app else source._home if isinstance(source, Run) else None
    if not isinstance(registry, Registry) or tools not in ("live", "recorded"):
        raise InvalidInput("Call replay(run) or replay(export, app), with tools='live' or tools='recorded'.")
    text = (
        source.export()
        if isinstance(source, Run)
        else source.read_text("utf-8")
        if isinstance(source, Path)
        else source
    )
    recording = Recording(text)
    _check(recording, registry, tools)
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(private_redis(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        recorded = RecordedTools(recording) if tools == "recorded" else None
        if recorded:
            twin = make_twin(registry, url, registry.client, recorded.stand_in)
        else:
            model = ScriptedClaude(RecordedModel(recording), strict=False, compact_at=_ENDLESS, keep=0)
            twin = make_twin(registry, url, stack.enter_context(model).client, None)
        stack.enter_context(twin.connected_to(url))
        stack.enter_context(embedded_worker(twin.binding))
        exported = _run(twin, recording, recorded, timeout).export()
    again = Recording(exported)
    first = next(_differences(recording, recording.root, again, again.root, bool(recorded)), None)
    return Replay(first, _answer(again.root), exported)


def _check(recording: Recording, registry: Registry, tools: str) -> None:
    facts = recording.root.run
    if facts.items or facts.config.program:
        raise InvalidInput(f"Run {facts.id} is a map or a program. Replay an item, or the program's parent.")
    for job in (job for found in recording.root.rounds for job in found.calls):
        if job.child and job.child not in recording.runs and (tools == "live" or job.name == run_code.NAME):
            raise InvalidInput(
                f"Run {facts.id} is a fork, whose original has the run of {job.name}. Replay that one."
            )
    if facts.agent not in registry.agents:
        raise InvalidInput(f"The app has no agent '{facts.agent}'. Import the module that defines it.")
    if tools == "recorded" and registry.agents[facts.agent].definition.setup.params.get("mcp_servers"):
        raise InvalidInput(
            "The API would call this agent's mcp_servers= for real. Replay an agent without them."
        )


def _run(twin: Celeriac, recording: Recording, recorded: RecordedTools | None, timeout: float) -> Run[Any]:
    root, facts = recording.root, recording.root.run
    spec, known = json.loads(bytes(root.spec)), twin.registry.toolbox.tools
    run = twin.registry.agents[facts.agent].start(
        messages=recording.opening(root),
        context=json.loads(root.context or "null"),
        budget=Budget(**facts.budget),
        tenant=facts.tenant,
        labels=facts.labels,
        system=spec["system"] or [] if facts.config.own_system else None,
        tools=[name for name in spec["rules"] if name in known] if facts.config.own_tools else None,
    )

    def has_stopped() -> bool:
        if recorded and recorded.has_missed:
            run.cancel()
        elif run.status == "waiting":
            again = Recording(run.export())
            for call, job, then in _waiting(recording, root, again, again.root):
                with contextlib.suppress(Conflict):  # Its time may have run out meanwhile.
                    _decide(run, call, job, then, bool(recorded))
        return not run.status.moves_by_itself

    wait_until(has_stopped, "the replay to end", timeout)
    for message in recording.follow_ups():
        if run.status == "done":
            run.send(message)
            wait_until(has_stopped, "the replay to end", timeout)
    return run


def _waiting(
    recording: Recording, old: ExportedRun | None, again: Recording, new: ExportedRun
) -> Iterator[tuple[str, ExportedJob, ExportedJob | None]]:
    """Each call that waits, with the one in its place in the recording."""
    before, now = recording.batches(old) if old else [], again.batches(new)
    calls = before[len(now) - 1][1] if 0 < len(now) <= len(before) else []
    for index, job in enumerate(new.rounds[-1].calls):
        then = calls[index] if index < len(calls) else None
        if job.why == "agent" and job.child in again.runs:
            yield from _waiting(
                recording, recording.runs.get((then and then.child) or ""), again, again.runs[job.child]
            )
        elif job.state == "waiting":
            yield question_id(job_id(new.rounds[-1].id, index), job.question, job.why), job, then


def _decide(run: Run[Any], call: str, job: ExportedJob, then: ExportedJob | None, is_stand_in: bool) -> None:
    first = then.decisions[0] if then and then.decisions else None
    if job.why == "sleep":
        run.complete(call, WAKING)
    elif job.why == "approval" and (is_stand_in or (first and first.decision == "approved")):
        run.approve(call, arguments=json.loads((first and first.edit) or "null"))
    elif job.why == "deferred" and then and then.output and not then.failure:
        run.complete(call, outcome_of(then))
    elif then and then.failure == "cancelled":
        run.cancel(call)
    else:
        run.deny(call, first.reason if first else None)


def _answer(run: ExportedRun) -> Any:
    return json.loads(run.rounds[-1].answer) if run.run.status == "done" else None


def _differences(
    recording: Recording, old: ExportedRun, again: Recording, new: ExportedRun, of_the_model: bool
) -> Iterator[Difference]:
    none: tuple[int, list[ExportedJob]] = (len(old.rounds) - 1, [])
    pairs = zip_longest(recording.batches(old), again.batches(new), fillvalue=none)
    for (turn, before), (_, now) in pairs:
        if not _are_the_same_calls(before, now):
            yield Difference(old.run.id, turn, "calls", list(map(call_of, before)), list(map(call_of, now)))
        for then, job in zip(before, now, strict=False):
            if then.child in recording.runs and job.child in again.runs:
                yield from _differences(
                    recording, recording.runs[then.child], again, again.runs[job.child], of_the_model
                )
            # A sub-agent's own differences have been looked at, and its error would quote the API.
            if (
                not of_the_model
                and not (then.child and then.failure and job.failure)
                and not then.failure == job.failure == "cancelled"  # Only the cause differs.
                and outcome_of(then) != outcome_of(job)
            ):
                what = f"outcome of {then.name}({then.input})"
                yield Difference(old.run.id, turn, what, outcome_of(then), outcome_of(job))
    if _answer(old) != _answer(new):
        yield Difference(old.run.id, len(old.rounds) - 1, "answer", _answer(old), _answer(new))


def _are_the_same_calls(before: list[ExportedJob], now: list[ExportedJob]) -> bool:
    """In any order. A program counts by the calls that it makes, and an edited call by its tool."""
    loose = {run_code.NAME, *(job.name for job in before if was_edited(job))}
    old, new = (
        Counter(job.name if job.name in loose else key_of(call_of(job)) for job in jobs)
        for jobs in (before, now)
    )
    return old == new
