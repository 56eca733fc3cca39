"""Reading whole runs out of Redis, for an export or a fork. The run may go on meanwhile."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.errors import InvalidInput
from celeriac.store import excerpts, keys
from celeriac.store.calls import Calls, WholeRound, adopt_jobs
from celeriac.store.export_format import (
    FORMAT,
    VERSION,
    ExportedJob,
    ExportedRound,
    ExportedRun,
    Header,
    RunFacts,
)
from celeriac.store.link import Link, no_run
from celeriac.store.records import Status, Usage
from celeriac.store.runs import Runs, no_model
from celeriac.store.schema import JobDoc, RunDoc, is_lasting_mark, new_id, read_round, read_run
from celeriac_workers.engine import keys as engine_keys
from celeriac_workers.engine.schema import job_id
from celeriac_workers.text import dump

_RUNS_AT_ONCE = 100


class Exports:
    def __init__(self, link: Link, runs: Runs, calls: Calls) -> None:
        self._link, self._runs, self._calls = link, runs, calls

    async def write(self, run_id: str) -> bytes:
        """A header, and a line for the run and for each of its sub-agents, parents first."""
        await self._runs.get(run_id)
        lines = [msgspec.json.encode(run) async for some in self.families([run_id]) for run in some]
        return b"\n".join([msgspec.json.encode(Header(FORMAT, VERSION, len(lines))), *lines, b""])

    async def families(self, roots: list[str]) -> AsyncGenerator[list[ExportedRun], None]:
        """These runs and all below them, a few at a time, parents first."""
        ids, at = list(roots), 0
        specs: dict[str, bytes] = {}
        while wanted := ids[at : at + _RUNS_AT_ONCE]:
            next_up = await self._runs.many(wanted)
            if [run.id for run in next_up] != wanted:
                raise InvalidInput(
                    f"Run {roots[0]} is being pruned, or has lost a sub-agent's data. It cannot be exported."
                )
            loading = (self._load(run, specs, at + n < len(roots)) for n, run in enumerate(next_up))
            loaded = await asyncio.gather(*loading)
            ids += (child for _, children in loaded for child in children)
            at += len(wanted)
            yield [run for run, _ in loaded]

    async def fork(self, run_id: str, turn: int | None, blocks: list[dict[str, Any]] | None) -> ExportedRun:
        """A new run with this one's first `turn` replies and their results."""
        doc = await self._runs.get(run_id)
        if doc.items or doc.config.program:
            raise no_model(run_id)
        run, _ = await self._load(doc, {}, with_context=True)
        _cut_back(run, turn, blocks)
        return run

    async def _load(
        self, run: RunDoc, specs: dict[str, bytes], with_context: bool
    ) -> tuple[ExportedRun, list[str]]:
        """And its children's ids. Lists only grow and past rounds never change, so one small snapshot
        fixes it."""
        link, run_id = self._link, run.id
        while True:
            tip = run.round
            [doc], [tip_doc, turn_doc], [messages], [events], inbox, marks = await link.snapshot(
                ("HGET", keys.run(run_id), "run"),
                ("HMGET", engine_keys.round(tip), "round", "body"),
                ("LLEN", keys.log(run_id)),
                ("LLEN", keys.events(run_id)),
                ("LRANGE", keys.inbox(run_id), 0, -1),
                ("HKEYS", keys.run(run_id)),
            )
            run = read_run(doc) if doc else await self._runs.get(run_id)
            if run.round == tip:
                break
        run.id = run_id
        rounds = await self._calls.whole_rounds(await self._calls.round_ids(run_id, 0, run.turn + 1))
        rounds[-1] = WholeRound(
            replace(read_round(tip_doc), id=tip), rounds[-1].calls, *adopt_jobs(tip, [turn_doc])
        )
        if run.config.spec not in specs:
            specs[run.config.spec] = await link.value("HGET", keys.specs(), run.config.spec)
        # Before its children, so that an item which starts meanwhile is among those.
        waiting = range(run.items.started, run.items.total) if run.items else range(0)
        prompts = await link.values([("HGET", keys.prompts(run_id), index) for index in waiting])
        exported_rounds, log, stored_events, children = await asyncio.gather(
            self._with_values(rounds),
            self._runs.log(run_id, 0, int(messages)),
            self._events(run_id, int(events)),
            link.items(keys.children(run_id), 0)
            if run.items or any(job.child for r in rounds for job in r.calls)
            else _nothing(),
        )
        exported = ExportedRun(
            run=msgspec.convert(run, RunFacts, from_attributes=True),
            spec=msgspec.Raw(specs[run.config.spec]),
            log=list(map(msgspec.Raw, log)),
            inbox=list(map(msgspec.Raw, inbox)),
            events=list(map(msgspec.Raw, stored_events)),
            rounds=exported_rounds,
            context=(await self._runs.context(run)).decode() if with_context else "",
            marks=[mark.decode() for mark in marks if is_lasting_mark(mark)],
        )
        if items := exported.run.items:
            del children[items.total :]
            exported.prompts = [prompt.decode() for prompt in prompts[len(children) - items.started :]]
            items.started = len(children)
        return exported, [child.decode() for child in children]

    async def _events(self, run_id: str, count: int) -> list[bytes]:
        found: list[bytes] = []
        while len(found) < count:
            more = await self._runs.stored_events(run_id, len(found), min(count - len(found), 1000))
            if not more:
                raise no_run(run_id)
            found += more
        return found

    async def _with_values(self, rounds: list[WholeRound]) -> list[ExportedRound]:
        jobs = [job for whole in rounds for job in (*whole.calls, whole.turn)]
        exported = {job.id: msgspec.convert(job, ExportedJob, from_attributes=True) for job in jobs}

        async def fill(value: Any, field: str, having: list[JobDoc]) -> None:
            for job, found in zip(having, await self._calls.starts(having, value, None), strict=True):
                setattr(exported[job.id], field, found.decode())

        texts, *_ = await asyncio.gather(
            self._link.read(
                [("HMGET", engine_keys.data(whole.round.id), "plan", "answer") for whole in rounds]
            ),
            fill("in", "input", jobs),
            fill("out", "output", [job for job in jobs if job.size]),
            fill("media", "attachments", [job for job in jobs if job.media]),
            fill("traceback", "traceback", [job for job in jobs if job.failure or job.failures]),
        )
        answers = await excerpts.resolve(
            self._link, [whole.round.id for whole in rounds], [t[1] for t in texts]
        )
        return [
            ExportedRound(
                id=found.id,
                root=found.root,
                parent=found.parent,
                memo=found.memo,
                reply_at=found.reply_at,
                ungathered=found.ungathered,
                plan=plan.decode(),
                answer=answer.decode(),
                calls=[exported[job.id] for job in calls],
                turn=exported[turn.id],
            )
            for (found, calls, turn), (plan, _), answer in zip(rounds, texts, answers, strict=True)
            if found.memo
        ]


async def _nothing() -> list[bytes]:
    return []


def _cut_back(run: ExportedRun, turn: int | None, blocks: list[dict[str, Any]] | None) -> None:
    last = len(run.rounds) - 1 - any(call.state != "done" for call in run.rounds[-1].calls)
    turn = last if turn is None else turn
    if not 0 <= turn <= last:
        raise InvalidInput(
            f"Run {run.run.id} can be forked at turns 0 to {last}, whose calls have ended; not at {turn}."
        )
    tip = run.rounds[turn]
    if tip.answer:  # What follows is the next question, which the fork is there to replace.
        reply = run.log[tip.reply_at : tip.reply_at + 1]
        run.log[tip.reply_at :] = [said for said in reply if msgspec.json.decode(said)["role"] == "assistant"]
    elif turn + 1 < len(run.rounds):
        run.log = run.log[: run.rounds[turn + 1].reply_at]
    # An upgrade may have changed the prompt and the tools since.
    tip.memo = replace(tip.memo, thinking_from=run.rounds[-1].memo.thinking_from).up_to(len(run.log))
    run.rounds, run.events, run.inbox = (
        run.rounds[: turn + 1],
        [],
        [msgspec.Raw(dump(blocks))] if blocks else [],
    )
    run.marks = []
    for kept in run.rounds:
        kept.id = new_id()
    for kept in run.rounds:
        kept.root, kept.parent = job_id(tip.id, None), None
    now, before = time.time_ns() // 1000, run.run
    tip.turn = ExportedJob(
        name=tip.turn.name,
        queue=tip.turn.queue,
        safe=True,
        state="idle",
        created=now // 1000,
        limits=tip.turn.limits,
        wants_context=tip.turn.wants_context,
    )
    run.run = RunFacts(
        id=new_id(),
        agent=before.agent,
        status=Status.DONE if tip.answer and not blocks else Status.RUNNING,
        prompt=before.prompt,
        created=now // 1000,
        updated=now // 1000,
        order=str(now),
        usage=Usage(),
        budget=before.budget,
        config=before.config,
        tenant=before.tenant,
        labels=before.labels,
    )
