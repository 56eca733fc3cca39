"""Putting exported runs into Redis, in steps of bounded size. `lua/imports.lua` is the other half."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from celeriac import events, inputs
from celeriac.errors import Conflict, InvalidInput
from celeriac.store import keys, ops
from celeriac.store.export_format import ExportedJob, ExportedRound, ExportedRun, RunFacts
from celeriac.store.figures import chain_by_key, label_of, round_figures
from celeriac.store.link import Link
from celeriac.store.schema import JobDoc, RoundDoc, is_lasting_mark, new_id, tags_of
from celeriac.store.spec import digest_of, read_spec
from celeriac_workers.engine import keys as engine_keys
from celeriac_workers.engine import pieces
from celeriac_workers.engine.keys import Key
from celeriac_workers.engine.op import MOST_BLOBS, Op, Refused
from celeriac_workers.engine.schema import Kind, job_field

_STEP_BYTES = 1_000_000
_IN_FLIGHT_OPS, _IN_FLIGHT_BYTES = 500, 8_000_000
_WAITS = ("approval", "lost", "sleep", "deferred", "agent")
_encode = msgspec.json.encode
Origin = Literal["new", "moving", "kept"]


class Imports:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def restore(self, family: list[ExportedRun], moving: bool = False) -> None:
        """With `moving`, the runs were in this Redis already: they keep their age, and fit even if it
        is full."""

        async def send(steps: _Steps) -> None:
            await self._send(itertools.chain(*map(steps.of, family)), moving)
            await self._send(steps.closing(), moving)

        try:
            await self._when_free(family[0].run.id, send, "moving" if moving else "new")
        except Refused as refusal:
            raise _conflict(refusal) from None

    async def bring_back(
        self,
        root: str,
        load: Callable[[], AsyncIterator[list[ExportedRun]]],
        is_current: Callable[[], Awaitable[bool]],
    ) -> bool:
        """From history. It is asked whether what it gave `is_current` once the id is held here, so a run
        that is deleted or replaced meanwhile stays so. False if it is deleted."""

        async def send(steps: _Steps) -> None:
            try:
                async for some in load():
                    await self._send(itertools.chain(*map(steps.of, some)), True)
                if await is_current():
                    await self._send(steps.closing(), True)
            finally:
                with contextlib.suppress(Refused):  # It does nothing to an import that has finished.
                    await self._link.call(ops.give_up_import(importer=steps.importer))

        try:
            await self._when_free(root, send, "kept")
        except Refused as refusal:
            if refusal.why == "round_exists" or (refusal.why == "exists" and refusal.detail != root):
                raise _conflict(refusal) from None
            return refusal.why != "deleted"
        return True

    async def _when_free(
        self, root: str, send: Callable[["_Steps"], Awaitable[None]], origin: Origin
    ) -> None:
        await self._link.wait_until_usable()
        while True:
            try:
                await send(_Steps(ops.Importer(root, new_id()), origin))
                break
            except Refused as refusal:
                if refusal.why != "busy":
                    raise
                await asyncio.sleep(0.05)
            finally:
                await self._link.client.finish_chores()
        await self._link.connections.broker.flush()

    async def _send(self, steps: Iterator[Op[None]], fits_anyway: bool) -> None:
        in_flight, size = [], 0
        for step in steps:
            step.new_work &= not fits_anyway
            in_flight.append(self._link.client.call(step, self._link.patient))
            size += step.size
            if len(in_flight) >= _IN_FLIGHT_OPS or size >= _IN_FLIGHT_BYTES:
                await _all_of(in_flight)
                in_flight, size = [], 0
        await _all_of(in_flight)


async def _all_of(answers: list["asyncio.Future[None]"]) -> None:
    """Raises the first failure in their order: those after it only say that the import was abandoned."""
    for answer in await asyncio.gather(*answers, return_exceptions=True):
        if answer:
            raise answer


def _conflict(refusal: Refused) -> Conflict:
    if refusal.why == "exists":
        return Conflict(f"A run {refusal.detail} exists already. Prune it first, or import into another app.")
    if refusal.why == "round_exists":
        return Conflict(
            "This Redis has the exported run already, under another id. Use fork() to copy it, or "
            "prune it first."
        )
    return Conflict("The import was silent for so long that it was given up. Import the run again.")


def check(family: list[ExportedRun]) -> None:
    """Raises `ValueError` unless the runs are whole, and belong together."""
    seen: set[str] = set()
    rounds = [stored.id for run in family for stored in run.rounds]
    for digest, spec in {run.run.config.spec: bytes(run.spec) for run in family}.items():
        read_spec(spec)
        if digest_of(spec) != digest:
            raise ValueError("a run's tools or system prompt were changed")
    for run in family:
        facts = run.run
        try:
            inputs.check_id(facts.id)
        except InvalidInput as error:
            raise ValueError(str(error)) from None
        is_in_place = facts.id not in seen and (not seen or (facts.parent in seen and not facts.items))
        if not (is_in_place and facts.order.isdecimal() and run.rounds and _has_all_parts(run, family)):
            raise ValueError(f"parts of run {facts.id} are missing, or do not belong together")
        for event in run.events:
            events.read(0, bytes(event))
        seen.add(facts.id)
    if len(set(rounds)) < len(rounds):
        raise ValueError("two rounds have one id")


def _has_all_parts(run: ExportedRun, family: list[ExportedRun]) -> bool:
    facts, tip = run.run, run.rounds[-1]
    if items := facts.items:
        started = sum(other.run.item is not None for other in family)
        return bool(facts.feed) and started == items.started == items.total - len(run.prompts)
    closed = run.rounds if facts.status.has_ended else run.rounds[:-1]
    return (
        tip.memo.context_at < len(run.log)
        and all(map(_is_whole, run.rounds))
        and all(call.state == "done" for past in closed for call in past.calls)
        and (facts.status != "done" or bool(tip.answer))
    )


def _is_whole(stored: ExportedRound) -> bool:
    for call in stored.calls:
        msgspec.json.decode(call.input, type=msgspec.Raw)
        if call.state == "done" and not call.failure:
            msgspec.json.decode(call.output, type=msgspec.Raw)
        if call.state == "waiting" and (
            call.why not in _WAITS or (call.why == "sleep" and not call.fallback)
        ):
            return False
    return stored.id.isascii() and stored.id.isalnum() and bool(stored.plan) == bool(stored.calls)


class _Steps:
    def __init__(self, importer: ops.Importer, origin: Origin) -> None:
        self.importer, self._origin = importer, origin
        self._depths: dict[str | None, int] = {}
        self._shown: list[tuple[str, int, bool]] = []

    def of(self, run: ExportedRun) -> Iterator[Op[None]]:
        """Parents must come first."""
        facts, spec, importer = run.run, bytes(run.spec), self.importer
        doc = run.doc()
        doc.id, doc.tags = "", tags_of(facts.tenant, facts.labels)
        if self._depths:
            doc.root, doc.depth = importer.root, self._depths[facts.parent] + 1
            yield ops.import_child(importer=importer, id=facts.id, run=doc, spec=spec)
        else:
            doc.parent = doc.call = doc.item = None  # A sub-agent that is exported alone stands alone.
            doc.items = doc.items and replace(doc.items, counts={})  # Each item adds itself.
            doc.copy, doc.recorded = ("kept", True) if self._origin == "kept" else (None, False)
            context, takes_over = run.context.encode() or None, self._origin == "moving"
            yield ops.begin_import(
                importer=importer, run=doc, spec=spec, context=context, takes_over=takes_over
            )
        self._depths[facts.id] = doc.depth
        self._shown.append((facts.id, facts.updated, facts.status.has_ended))
        for key, items in ((keys.log, run.log), (keys.inbox, run.inbox), (keys.events, run.events)):
            for at, part in _slices(list(map(bytes, items))):
                yield ops.import_items(importer=importer, id=facts.id, key=key.name, at=at, items=part)
        prompts = enumerate(run.prompts, facts.items.started if facts.items else 0)
        yield from _fields(importer, keys.prompts, facts.id, {str(at): text.encode() for at, text in prompts})
        yield from _fields(
            importer, keys.run, facts.id, {mark: b"1" for mark in run.marks if is_lasting_mark(mark)}
        )
        for turn, stored in enumerate(run.rounds):
            yield from _round_steps(importer, facts, turn, stored, stored is run.rounds[-1])

    def closing(self) -> Iterator[Op[None]]:
        for run_id, updated, _ in reversed(self._shown):
            ended_at = None if self._origin == "new" else updated
            yield ops.show_imported(importer=self.importer, id=run_id, ended_at=ended_at)
        yield from (ops.revive(id=run_id) for run_id, _, has_ended in reversed(self._shown) if not has_ended)


def _fields(importer: ops.Importer, key: Key, subject: str, fields: dict[str, bytes]) -> Iterator[Op[None]]:
    names = list(fields)
    for at, part in _slices(list(fields.values())):
        yield ops.import_fields(
            importer=importer, key=key.name, subject=subject, fields=names[at : at + len(part)], values=part
        )


def _round_steps(
    importer: ops.Importer, run: RunFacts, turn: int, stored: ExportedRound, is_newest: bool
) -> Iterator[Op[None]]:
    data = {name: text.encode() for name, text in (("plan", stored.plan), ("answer", stored.answer)) if text}
    calls = [_job(call, index, data) for index, call in enumerate(stored.calls)]
    body = _job(stored.turn, None, data)
    if is_newest:
        body.state, body.why, body.due, body.note = "idle", None, None, None
    still_open = [job for job in calls if job.state != "done"]
    chain_by_key(still_open)
    for job in still_open:
        if job.after is not None:
            calls[job.after].before = job.index
    doc = RoundDoc(
        scope=run.id,
        priority=run.config.priority,
        share=run.config.share,
        root=stored.root,
        parent=stored.parent,
        size=len(calls),
        windows={},
        memo=stored.memo,
        reply_at=stored.reply_at,
        ungathered=stored.ungathered,
        decided=any(job.decisions for job in calls),
        revived=0 if is_newest and not run.status.has_ended else None,
        **round_figures(calls),
    )
    yield ops.import_round(importer=importer, id=run.id, at=turn, round=stored.id, doc=_encode(doc))
    jobs = {job_field(job.index): _encode(job) for job in (*calls, body)}
    yield from _fields(importer, engine_keys.round, stored.id, jobs)
    yield from _fields(importer, engine_keys.data, stored.id, data)


def _job(exported: ExportedJob, index: int | None, data: dict[str, bytes]) -> JobDoc:
    """Its document. Its values go into `data`."""
    job = msgspec.convert(exported, JobDoc, from_attributes=True)
    job.index, job.kind = index, Kind.TURN if index is None else Kind.CALL
    output, media = exported.output.encode(), exported.attachments.encode()
    job.size, job.media = len(output), len(media)
    values: dict[str, Any] = {
        "in": [exported.input.encode()],
        "traceback": [exported.traceback.encode()],
        "out": pieces.cut(output),
        "media": pieces.cut(media),
    }
    for name, parts in values.items():
        data.update(
            (pieces.field(name, job_field(index), number), part) for number, part in enumerate(parts) if part
        )
    if index is not None:
        if job.state in ("idle", "held", "queued") and job.why != "timer":
            job.state, job.why = "held", "paused"
        job.counted = label_of(job)
    return job


def _slices(items: list[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    first = size = 0
    for at, item in enumerate(items):
        if at > first and (at - first == MOST_BLOBS or size + len(item) > _STEP_BYTES):
            yield first, items[first:at]
            first, size = at, 0
        size += len(item)
    if items:
        yield first, items[first:]
