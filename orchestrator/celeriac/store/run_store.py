"""Reading runs from Redis, and running ops on them. Everything here runs on the engine loop."""

import os
from pathlib import Path
from typing import Any

import msgspec

from celeriac.errors import NotFound
from celeriac.store.records import JobRecord, RoundRecord, RunRecord, read_job, read_round, read_run
from celeriac_workers.celery.connections import Connections
from celeriac_workers.engine.script import Answer, Script

_LUA = ["runs", "start", "admit", "turn", "steer", "archive"]
SCRIPT = Script(Path(__file__).parent / "lua" / f"{name}.lua" for name in _LUA)
Command = tuple[str | int, ...]


def new_id() -> str:
    return os.urandom(8).hex()


def no_run(run_id: str) -> NotFound:
    return NotFound(f"There is no run {run_id!r}. It may be pruned, or under another app name or Redis.")


def as_dict(pairs: list[bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in zip(pairs[::2], pairs[1::2], strict=True)}


class RunStore:
    def __init__(self, connections: Connections, patient: bool = False) -> None:
        self.connections, self._patient = connections, patient
        self.now = 0
        """Redis's clock at the last read."""

    async def call(self, op: str, args: dict[str, Any], *blobs: bytes, new_work: bool = False) -> Answer:
        answer = await self.connections.client.call(
            op, args, *blobs, patient=self._patient, new_work=new_work
        )
        if answer.refused == "missing":
            raise no_run(args["id"])
        return answer

    async def change(self, op: str, args: dict[str, Any], *blobs: bytes, new_work: bool = False) -> Answer:
        """Also waits for the messages that it causes, since the caller may exit right after."""
        answer = await self.call(op, args | {"request": new_id()}, *blobs, new_work=new_work)
        await self.connections.broker.flush()
        return answer

    async def read(self, *commands: Command) -> list[list[bytes]]:
        """One snapshot. Each command gives a list; a missing value is empty."""
        answer = await self.call("read", {"commands": commands})
        self.now, blobs = answer.value["now"], iter(answer.blobs)
        return [[next(blobs) for _ in range(count)] for count in answer.value.get("counts", ())]

    async def values(self, *commands: Command) -> list[bytes]:
        return [value for [value] in await self.read(*commands)]

    async def names(self, command: Command) -> list[str]:
        [found] = await self.read(command)
        return [name.decode() for name in found]

    async def state(self, run_id: str) -> tuple[RunRecord, bytes]:
        """The run, and its answer if it is done."""
        answer = await self.call("state", {"id": run_id})
        return msgspec.convert(answer.value["run"] | {"id": run_id}, RunRecord), answer.blobs[0]

    async def run(self, run_id: str) -> RunRecord:
        for record in await self.runs([run_id]):
            return record
        raise no_run(run_id)

    async def runs(self, ids: list[str]) -> list[RunRecord]:
        docs = await self.values(*(("HGET", f"run:{run_id}", "run") for run_id in ids))
        return [msgspec.structs.replace(read_run(doc), id=i) for i, doc in zip(ids, docs, strict=True) if doc]

    async def listing(
        self, agent: str | None, status: str | None, offset: int, limit: int
    ) -> tuple[list[RunRecord], int]:
        """A page of runs, and how many there are in all."""
        index = f"index:{agent or '*'}:{status or '*'}"
        ids, [total] = await self.read(("ZREVRANGE", index, offset, offset + limit - 1), ("ZCARD", index))
        return await self.runs([i.decode() for i in ids[:limit]]), int(total)

    async def ids_from(self, prefix: str, limit: int) -> list[str]:
        found = await self.names(("ZRANGE", "ids", f"[{prefix}", "+", "BYLEX", "LIMIT", 0, limit))
        return [run_id for run_id in found if run_id.startswith(prefix)]

    async def round_ids(self, run_id: str, first: int = 0, last: int = -1) -> list[str]:
        return await self.names(("LRANGE", f"rounds:{run_id}", first, last))

    async def round_records(self, ids: list[str]) -> list[RoundRecord]:
        return list(map(read_round, await self.values(*(("HGET", f"round:{i}", "round") for i in ids))))

    async def rounds(self, ids: list[str]) -> list[tuple[RoundRecord, list[JobRecord], JobRecord]]:
        """Each round with its calls, and the turn that follows it."""
        found = []
        for round_id, pairs in zip(
            ids, await self.read(*(("HGETALL", f"round:{i}") for i in ids)), strict=True
        ):
            docs = as_dict(pairs)
            if not docs:
                raise NotFound("The run was pruned.")
            record = read_round(docs.pop("round"))
            jobs = {slot: read_job(doc) for slot, doc in docs.items()}
            for slot, job in jobs.items():
                job.id = f"{round_id}-{slot}"
            found.append((record, [jobs[str(slot)] for slot in range(record.size)], jobs["body"]))
        return found

    async def job_data(self, ids: list[str], *fields: str) -> list[list[bytes]]:
        """For each call, some of: in, out, media, trace."""
        places = (job_id.rpartition("-") for job_id in ids)
        return await self.read(
            *(("HMGET", f"data:{r}", *(f"{f}:{slot}" for f in fields)) for r, _, slot in places)
        )
