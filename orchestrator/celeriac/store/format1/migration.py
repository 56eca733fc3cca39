"""Moving 0.1's runs to today's keys. The first process to find them does it, and all others wait.

It begins once no 0.1 worker is alive, and first shuts out whatever else of 0.1 is still connected.
Each family is then read as an export, imported, and removed, so any process can go on after a crash.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable
from typing import Literal

import msgspec

from celeriac.errors import ConfigError, Conflict, RedisUnavailable
from celeriac.store import imports
from celeriac.store.format1.exports import StoredRound, StoredRun, convert
from celeriac.store.link import Link
from celeriac.store.log import AT_ONCE
from celeriac.store.ops import Taken
from celeriac.store.runs import Runs, Start, check_same_start
from celeriac.store.schema import new_id
from celeriac_workers.celery.connections import Connections
from celeriac_workers.engine.client import PATIENCE, newer_format
from celeriac_workers.engine.op import Refused, op
from celeriac_workers.engine.schema import FORMAT
from celeriac_workers.telemetry import log

_PAGE = 500
_FAMILIES_AT_ONCE = 50
_LISTS = ("log", "inbox", "events", "children", "rounds")
_DERIVED = (
    "backlog",
    "sent",
    "queues",
    "claims",
    "line",
    "gates",
    "gate",
    "starts",
    "index",
    "spec_users",
    "warming",
    "run",
)
_ROLLED_BACK = (
    "Redis restarted and may have lost writes, so this run could repeat a side effect. "
    "Check what its tools have done, then resume it."
)


class _Found(msgspec.Struct):
    state: Literal["done", "old_workers", "under_way", "ours"]
    workers: list[str] = []
    rolled_back: bool = False


@op("format1.check")
def _check(*, prefix: str, owner: str, format: int, promoted: bool) -> _Found:
    """Refused with `format`. The steps below are refused with `taken_over` once another process has the
    lease."""


@op("format1.fence")
def _fence(*, prefix: str, owner: str, ids: list[str]) -> None: ...


@op("format1.keep_rate")
def _keep_rate(*, prefix: str, owner: str, name: str) -> None: ...


@op("format1.keep_notice")
def _keep_notice(*, prefix: str, owner: str, round: str) -> None: ...


@op("format1.remove")
def _remove(*, prefix: str, owner: str, keys: list[str], ids: list[str]) -> None: ...


@op("format1.finish")
def _finish(*, prefix: str, owner: str) -> None: ...


@op("format1.reserve_id")
def _reserve_id(*, prefix: str, id: str) -> Taken | None: ...


class Migration:
    def __init__(self, connections: Connections) -> None:
        self._connections, self._done = connections, False
        self._prefix, self._owner = f"celeriac:{connections.client.app_name}:", new_id()
        self._old, self._new = Link(connections, False, prefix=self._prefix), Link(connections, False)
        self._moving: asyncio.Future[None] | None = None

    async def wait_until_done(self, patient: bool) -> None:
        deadline, told = time.monotonic() + PATIENCE + 1, False
        while workers := await self._advance(patient):
            problem = (
                f"Workers of Celeriac 0.1 are still running ({', '.join(sorted(set(workers))[:5])}). "
                "Stop them, and the stored runs are moved to this release's format"
            )
            if not patient and time.monotonic() > deadline:
                raise ConfigError(f"{problem}.")
            if patient and not told:
                log.warning("%s. Waiting for that.", problem)
                told = True
            await asyncio.sleep(0.2)

    async def start_meanwhile(self, start: Start, patient: bool) -> bool:
        """Accept a run while 0.1's workers hold the migration up. False if they do not."""
        if not await self._advance(patient):
            return False
        if taken := await self._new.call(_reserve_id(prefix=self._prefix, id=start.id)):
            check_same_start(start, taken)
        else:
            await Runs(self._new).start(start)
        return True

    async def _advance(self, patient: bool) -> list[str]:
        """Until it is done, or held up by the workers that are returned."""
        client = self._connections.client
        while not self._done:
            try:
                promoted = (client.server or await client.inspect()).promoted
                check = _check(prefix=self._prefix, owner=self._owner, format=FORMAT, promoted=promoted)
                found = await client.call(check, patient)
                self._done = found.state == "done"
                if found.state == "old_workers":
                    return found.workers
                if found.state == "under_way":
                    await asyncio.sleep(0.1)
                elif found.state == "ours":
                    if self._moving is None or self._moving.done():
                        self._moving = asyncio.ensure_future(self._move_all(found.rolled_back))
                    await asyncio.shield(self._moving)
            except Refused as refusal:
                if refusal.why == "format":
                    raise newer_format(refusal.detail) from None
            except (RedisUnavailable, ConfigError) as error:
                if not patient:
                    raise
                await asyncio.sleep(isinstance(error, ConfigError))
        return []

    async def _move_all(self, rolled_back: bool) -> None:
        old, prefix, owner = self._old, self._prefix, self._owner
        log.warning("Moving the stored runs from format 1 to format %d.", FORMAT)
        renewing = asyncio.ensure_future(self._keep_lease())
        try:
            async for ids in self._pages():
                await old.call(_fence(prefix=prefix, owner=owner, ids=ids))
            for name in await old.names("HKEYS", "gates"):
                await old.call(_keep_rate(prefix=prefix, owner=owner, name=name))
            room = asyncio.Semaphore(_FAMILIES_AT_ONCE)
            async for ids in self._pages():
                docs = await old.values([("HGET", f"fenced:{run_id}", "run") for run_id in ids])
                roots = [i for i, doc in zip(ids, docs, strict=True) if doc and b'"parent":"' not in doc]
                moves = (self._move_family(root, rolled_back, room) for root in roots)
                for failure in filter(None, await asyncio.gather(*moves, return_exceptions=True)):
                    raise failure
            await self._clear_the_rest()
        finally:
            renewing.cancel()
        await old.change(_finish(prefix=prefix, owner=owner))

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(2)
            with contextlib.suppress(Refused, RedisUnavailable):
                await self._old.call(_fence(prefix=self._prefix, owner=self._owner, ids=[]))

    async def _pages(self) -> AsyncIterator[list[str]]:
        after = "-"
        while ids := await self._old.names("ZRANGE", "ids", after, "+", "BYLEX", "LIMIT", 0, _PAGE):
            yield ids
            after = f"({ids[-1]}"

    async def _move_family(self, root: str, rolled_back: bool, room: asyncio.Semaphore) -> None:
        async with room:
            ids = [root]
            family: list[StoredRun] = []
            try:
                # One that has arrived is only removed, since a crash may have left half of that done.
                arrived = await self._new.value("ZSCORE", "ids", root)
                while len(family) < len(ids):
                    next_up = ids[len(family) : len(family) + _FAMILIES_AT_ONCE]
                    for run in await asyncio.gather(
                        *(self._load(run_id, bool(arrived)) for run_id in next_up)
                    ):
                        family.append(run)
                        ids += run.children
                if not arrived:
                    await self._import(family, rolled_back)
            except (ValueError, LookupError, TypeError, msgspec.DecodeError, Conflict) as error:
                log.warning(
                    "Run %s is damaged (%s), and stays under the keys %s*.", root, error, self._prefix
                )
                return
            # Children first and each run's own lists last, so that what is left can still be found.
            keys = [
                key
                for run in reversed(family)
                for key in (
                    *(f"{kind}:{stored.id}" for stored in run.rounds for kind in ("round", "data")),
                    *(f"{kind}:{run.id}" for kind in ("shared", *_LISTS, "fenced")),
                )
            ]
            await self._remove(keys, ids)

    async def _import(self, stored: list[StoredRun], rolled_back: bool) -> None:
        family = convert(stored)
        imports.check(family)
        for run in (run.run for run in family):
            if rolled_back and run.config.unsafe and not run.status.has_ended:
                run.paused, run.quarantined = _ROLLED_BACK, True
        await imports.Imports(self._new).restore(family, moving=True)

    async def _load(self, run_id: str, only_names: bool) -> StoredRun:
        old = self._old
        [doc], [context], *lengths = await old.read(
            [
                ("HGET", f"fenced:{run_id}", "run"),
                ("GET", f"shared:{run_id}"),
                *(("LLEN", f"{name}:{run_id}") for name in _LISTS),
            ]
        )
        lists = [
            old.items(f"{name}:{run_id}", 0, int(length), AT_ONCE if name == "log" else 1000)
            for name, [length] in zip(_LISTS, lengths, strict=True)
        ]
        said, inbox, events, children, round_ids = await asyncio.gather(*lists)
        rounds = [StoredRound(round_id.decode(), {}, {}) for round_id in round_ids]
        run, spec = {}, b"{}"
        if not only_names:
            run = msgspec.json.decode(doc)
            spec = await old.value("HGET", "fenced_specs", run["spec"])
            hashes = [f"{kind}:{stored.id}" for stored in rounds for kind in ("round", "data")]
            names = [
                [name.decode() for name in found]
                for found in await old.read([("HKEYS", key) for key in hashes])
            ]
            values = iter(
                await old.values(
                    [
                        ("HGET", key, name)
                        for key, fields in zip(hashes, names, strict=True)
                        for name in fields
                    ]
                )
            )
            for stored, jobs, data in zip(rounds, names[::2], names[1::2], strict=True):
                stored.docs = {name: msgspec.json.decode(next(values)) for name in jobs}
                stored.data = {name: next(values).decode() for name in data}
        raw = [list(map(msgspec.Raw, items)) for items in (said, inbox, events)]
        return StoredRun(
            run_id,
            run,
            msgspec.Raw(spec),
            context.decode(),
            raw[0],
            raw[1],
            raw[2],
            [c.decode() for c in children],
            rounds,
        )

    async def _clear_the_rest(self) -> None:
        """Notices that had yet to go out, replies that were still streaming, and what 0.1 derived."""
        old, left = self._old, await self._old.keys()
        rounds = [key.removeprefix("round:") for key in left if key.startswith("round:")]
        for round_id in rounds:
            if b'"memo":' not in await old.value("HGET", f"round:{round_id}", "round"):
                await old.call(_keep_notice(prefix=self._prefix, owner=self._owner, round=round_id))
        damaged = any(key.startswith("fenced:") for key in left)
        derived = [key for key in left if key.partition(":")[0] in _DERIVED]
        await self._remove([*derived, *(() if damaged else ("fenced_specs", "ids"))], [])

    async def _remove(self, keys: list[str], ids: list[str]) -> None:
        def pages(items: list[str]) -> Iterable[list[str]]:
            return (items[at : at + _PAGE] for at in range(0, len(items), _PAGE))

        for page in pages(keys):
            await self._old.call(_remove(prefix=self._prefix, owner=self._owner, keys=page, ids=[]))
        for page in pages(ids):
            await self._old.call(_remove(prefix=self._prefix, owner=self._owner, keys=[], ids=page))
