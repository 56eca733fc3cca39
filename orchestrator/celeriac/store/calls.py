"""Reading rounds, their jobs, and the jobs' values."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from celeriac.store import excerpts, keys
from celeriac.store.link import Link, gone
from celeriac.store.records import Call, Decision
from celeriac.store.schema import JobDoc, RoundDoc, read_job, read_round
from celeriac_workers.engine import keys as engine_keys
from celeriac_workers.engine import pieces
from celeriac_workers.engine.schema import job_id, place_of

Value = Literal["in", "out", "media", "traceback"]
_JOBS_AT_ONCE = 500


class WholeRound(NamedTuple):
    round: RoundDoc
    calls: list[JobDoc]
    turn: JobDoc
    """The one that follows the calls."""


def adopt_jobs(round_id: str, docs: Sequence[bytes]) -> list[JobDoc]:
    try:
        jobs = list(map(read_job, docs))
    except msgspec.DecodeError:
        raise gone() from None
    for job in jobs:
        job.id = job_id(round_id, job.index)
    return jobs


class Calls:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def round_ids(self, run_id: str, first: int = 0, end: int | None = None) -> list[str]:
        return [found.decode() for found in await self._link.items(keys.rounds(run_id), first, end)]

    async def rounds(self, ids: list[str]) -> list[RoundDoc]:
        docs = await self._link.values([("HGET", engine_keys.round(round_id), "round") for round_id in ids])
        if not all(docs):
            raise gone()
        rounds = list(map(read_round, docs))
        for round_id, found in zip(ids, rounds, strict=True):
            found.id = round_id
        return rounds

    async def whole_rounds(self, ids: list[str]) -> list[WholeRound]:
        rounds = await self.rounds(ids)
        commands = [
            (
                "HMGET",
                engine_keys.round(found.id),
                *(["body"] if at < 0 else range(at, min(at + _JOBS_AT_ONCE, found.size))),
            )
            for found in rounds
            for at in (-1, *range(0, found.size, _JOBS_AT_ONCE))
        ]
        docs, at, whole = await self._link.values(commands), 0, []
        for found in rounds:
            turn, *calls = adopt_jobs(found.id, docs[at : at + found.size + 1])
            whole.append(WholeRound(found, calls, turn))
            at += found.size + 1
        return whole

    async def whole_round(self, round_id: str) -> WholeRound:
        return (await self.whole_rounds([round_id]))[0]

    async def job(self, job: str) -> JobDoc | None:
        round_id, field = place_of(job)
        doc = field.isdecimal() and await self._link.value("HGET", engine_keys.round(round_id), field)
        return adopt_jobs(round_id, [doc])[0] if doc else None

    async def jobs(self, ids: list[str]) -> dict[str, JobDoc]:
        """Those that exist."""
        places = [place for place in map(place_of, ids) if place[1].isdecimal() or place[1] == "body"]
        docs = await self._link.values([("HGET", engine_keys.round(at), field) for at, field in places])
        found = (adopt_jobs(at, [doc])[0] for (at, _), doc in zip(places, docs, strict=True) if doc)
        return {job.id: job for job in found}

    async def plans(self, ids: list[str]) -> list[bytes]:
        return await self._link.values([("HGET", engine_keys.data(round_id), "plan") for round_id in ids])

    async def starts(self, jobs: Sequence[JobDoc], value: Value, length: int | None) -> list[bytes]:
        """Each job's value, up to `length` bytes of it. With None, the whole."""
        found = await self._link.values([_piece(job, value, 0) for job in jobs], length)
        found = [
            whole[:length] for whole in await excerpts.resolve(self._link, _rounds_of(jobs, value), found)
        ]
        for at, job in enumerate(jobs):
            wanted = min(_size(job, value), length or _size(job, value))
            if len(found[at]) < wanted:
                joined = bytearray()
                async for piece in self.pieces(job, value):
                    joined += piece
                    if len(joined) >= wanted:
                        break
                found[at] = bytes(joined[:wanted])
        return found

    async def value(self, job: JobDoc, value: Value) -> bytes:
        return (await self.starts([job], value, None))[0]

    async def pieces(self, job: JobDoc, value: Value) -> AsyncIterator[bytes]:
        left, number = _size(job, value), 0
        while left > 0:
            piece = await self._link.value(*_piece(job, value, number))
            if not number:
                [piece] = await excerpts.resolve(self._link, _rounds_of([job], value), [piece])
            if not piece:
                raise gone()
            yield piece
            left, number = left - len(piece), number + 1

    async def describe(self, run_id: str, jobs: list[JobDoc]) -> list[Call]:
        values = await asyncio.gather(
            *(self.starts(jobs, value, None) for value in ("in", "out", "traceback"))
        )
        return [
            Call(
                id=question_id(job.id, job.question, job.why),
                run_id=run_id,
                name=job.name,
                arguments=json.loads(given),
                state="held" if job.state == "idle" else job.state,
                why=job.why,
                attempt=job.attempt,
                worker=job.worker,
                failure=job.failure,
                output=json.loads(out) if job.state == "done" and not job.failure else None,
                error=out.decode() if job.failure else None,
                traceback=traceback.decode() or None,
                decisions=[Decision(*msgspec.structs.astuple(made)) for made in job.decisions],
            )
            for job, given, out, traceback in zip(jobs, *values, strict=True)
        ]

    async def one_of_run(self, run_id: str, call_id: str) -> Call | None:
        job = await self.job(call_id.partition("~")[0])
        if job and (await self.rounds([place_of(job.id)[0]]))[0].scope == run_id:
            return (await self.describe(run_id, [job]))[0]
        return None

    async def of_run(self, run_id: str) -> list[Call]:
        rounds = await self.whole_rounds(await self.round_ids(run_id))
        return await self.describe(run_id, [job for whole in rounds for job in whole.calls])


def question_id(job: str, question: int, why: str | None) -> str:
    return f"{job}~{question}" if question > 1 and why in ("approval", "lost") else job


def _rounds_of(jobs: Sequence[JobDoc], value: Value) -> list[str]:
    return [
        place_of(job.id)[0] if value == "in" or (value == "out" and not job.failure) else "" for job in jobs
    ]


def _size(job: JobDoc, value: Value) -> int:
    """Of a value that may be in pieces."""
    return {"out": job.size, "media": job.media}.get(value, 0)


def _piece(job: JobDoc, value: Value, number: int) -> tuple[str, str, str]:
    round_id, field = place_of(job.id)
    return "HGET", engine_keys.data(round_id), pieces.field(value, field, number)
