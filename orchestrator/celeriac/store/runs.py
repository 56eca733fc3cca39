"""Starting, finding, reading and steering runs."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from celeriac import events, prompting
from celeriac.errors import ConfigError, Conflict, InvalidInput
from celeriac.store import excerpts, keys, log, ops, packed_events
from celeriac.store.link import Link
from celeriac.store.ops import NewRun as NewRun
from celeriac.store.records import Status
from celeriac.store.schema import RunDoc, new_id, read_run, request_id
from celeriac_workers.engine import keys as engine_keys
from celeriac_workers.engine import pieces
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.op import Refused
from celeriac_workers.engine.schema import place_of
from celeriac_workers.text import dump, repair
from celeriac_workers.tools.call import ToolError

_EVENTS_AT_ONCE = 2000


@dataclass(frozen=True)
class Start:
    id: str
    run: NewRun
    spec: bytes
    messages: list[bytes]
    context: bytes = b""
    root_task: str | None = None
    parent_task: str | None = None
    unchecked: bool = False
    """Its id is the caller's, and has not been looked for in history."""


class State(NamedTuple):
    run: RunDoc
    answer: bytes
    still_since: int | None
    """Since when it has been `running` with none of its jobs running."""
    now: int


class Runs:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def start(self, start: Start) -> None:
        request = ops.start(
            id=start.id,
            run=start.run,
            round=new_id(),
            root_task=start.root_task,
            parent_task=start.parent_task,
            spec=start.spec,
            messages=list(map(log.pack, start.messages)),
            context=start.context or None,
            unchecked=start.unchecked,
        )
        while True:
            try:
                return check_same_start(start, await self._link.change(request))
            except Refused as refusal:
                if refusal.why == "history":
                    raise ConfigError(
                        f"The workers keep a history, which may hold the id {start.id!r}. Give this process "
                        "their history= or CELERIAC_HISTORY."
                    ) from None
            await asyncio.sleep(0.05)  # A run of that id is being removed or imported.

    async def start_sub_agent(self, claim: Claim[Any], start: Start) -> None:
        """The call then waits for it, and its claim is settled."""
        messages = list(map(log.pack, start.messages))
        request = ops.start_sub_agent(
            claim=claim.ref, run=start.run, round=new_id(), spec=start.spec, messages=messages
        )
        try:
            await self._link.call(request)
        except Refused as refusal:
            if refusal.why == "depth":
                raise ToolError(
                    f"Sub-agents nest at most {refusal.detail} deep. Do this task yourself."
                ) from None
            raise ToolError(f"Another run has the sub-agent's id, {refusal.detail}. Call it again.") from None

    async def wait_as_task(self, claim: Claim[Any], run_id: str) -> None:
        """The job goes out again with the run's outcome, and its claim is settled."""
        await self._link.call(ops.wait_for_run(claim=claim.ref, id=run_id))

    async def state(self, run_id: str, with_answer: bool = False) -> State:
        found = await self._link.call(ops.state(id=run_id, with_answer=with_answer))
        run = read_run(found.doc)
        run.id = run_id
        return State(run, found.answer, found.still_since, found.now)

    async def get(self, run_id: str) -> RunDoc:
        return (await self.state(run_id)).run

    async def explain(self, run_id: str, still_since: int, reason: str | None) -> None:
        """Say why a run is not moving, unless it has moved meanwhile."""
        await self._link.call(ops.explain(id=run_id, still_since=still_since, reason=reason))

    async def many(self, ids: list[str]) -> list[RunDoc]:
        """Those that exist."""
        found = []
        docs = await self._link.values([("HGET", keys.run(run_id), "run") for run_id in ids])
        for run_id, doc in zip(ids, docs, strict=True):
            with contextlib.suppress(msgspec.DecodeError):
                found.append(read_run(doc))
                found[-1].id = run_id
        return found

    async def count_by_status(self) -> dict[Status, int]:
        counts = await self._link.values([("ZCARD", keys.index(f"*:{status}")) for status in Status])
        return dict(zip(Status, map(int, counts), strict=True))

    async def children(self, run_id: str, newest: int | None = None) -> list[RunDoc]:
        key = keys.children(run_id)
        ids = await (
            self._link.values([("LRANGE", key, -newest, -1)]) if newest else self._link.items(key, 0)
        )
        return await self.many([child.decode() for child in ids])

    async def count_children(self, ids: list[str]) -> list[int]:
        return list(map(int, await self._link.values([("LLEN", keys.children(run_id)) for run_id in ids])))

    async def context(self, run: RunDoc) -> bytes:
        return await self._link.value("HGET", keys.run(run.root or run.id), "context")

    async def log(self, run_id: str, first: int = 0, end: int | None = None) -> list[bytes]:
        return list(map(log.unpack, await self._link.items(keys.log(run_id), first, end, log.AT_ONCE)))

    async def inbox(self, run_id: str) -> list[bytes]:
        return await self._link.values([("LRANGE", keys.inbox(run_id), 0, -1)])

    async def events(self, run_id: str, after: int, count: int = _EVENTS_AT_ONCE) -> list[events.Event]:
        """The next few."""
        stored = await self.stored_events(run_id, after, count)
        found = [events.read(position, event) for position, event in enumerate(stored, after + 1)]
        # Arguments are stored once, with their call.
        calls = [event for event in found if isinstance(event, events.CallQueued | events.CallWaiting)]
        places = [place_of(call.call_id.partition("~")[0]) for call in calls]
        given = await self._link.values(
            [("HGET", engine_keys.data(at), pieces.field("in", field, 0)) for at, field in places]
        )
        given = await excerpts.resolve(self._link, [at for at, _ in places], given)
        for call, arguments in zip(calls, given, strict=True):
            call.arguments = json.loads(arguments or b"null")
        return found

    async def stored_events(self, run_id: str, after: int, count: int) -> list[bytes]:
        return await packed_events.read(self._link, run_id, after, count)

    async def count_events(self, run_id: str) -> int:
        return int(await self._link.value("LLEN", keys.events(run_id)))

    @contextlib.contextmanager
    def notices(self, run_id: str, of_events: bool) -> Iterator[asyncio.Event]:
        """Set on each new event, or else on each change of status. A notice can be lost with its
        connection."""
        notice = asyncio.Event()
        channel = f"{'events' if of_events else 'status'}:{run_id}"
        with self._link.connections.channels.listening(channel, lambda _: notice.set()):
            yield notice

    async def send(
        self, run_id: str, blocks: list[dict[str, Any]], once: str | None = None, interrupt: bool = False
    ) -> None:
        text, share = prompting.text_of(blocks), prompting.share_of_limit(blocks)
        try:
            await self._link.change(
                ops.send(
                    id=run_id,
                    request=request_id(once),
                    text=text,
                    share=share,
                    blocks=dump(blocks),
                    interrupt=interrupt,
                )
            )
        except Refused as refusal:
            if refusal.why == "no_model":
                raise no_model(run_id) from None
            raise InvalidInput(
                f"With those that Claude has yet to read, this message is over {prompting.LIMITS}. "
                "Send it after the next turn."
            ) from None

    async def cancel(self, run_id: str, by: str | None = None, once: str | None = None) -> None:
        await self._link.change(ops.cancel(id=run_id, request=request_id(once), by=by and repair(by)))

    async def upgrade(self, run_id: str, digest: str, unsafe: bool, spec: bytes) -> None:
        try:
            await self._link.change(
                ops.upgrade(id=run_id, request=new_id(), digest=digest, unsafe=unsafe, spec=spec)
            )
        except Refused as refusal:
            if refusal.why == "no_model":
                raise no_model(run_id) from None
            raise Conflict(
                f"Run {run_id} is in the middle of a turn, or of a batch. Upgrade it once it has its reply."
            ) from None


def no_model(run_id: str) -> Conflict:
    return Conflict(
        f"Run {run_id} is a map or a program, and has no conversation. Use an item, or the parent."
    )


def check_same_start(start: Start, taken: ops.Taken | None) -> None:
    """The same id twice starts one run, but must not hand one caller's run to another."""
    if taken is None:
        return
    if taken.agent != start.run.agent:
        raise Conflict(
            f"The id {start.id!r} belongs to a run of the agent '{taken.agent}'. Choose another id."
        )
    if taken.is_map != bool(start.run.items):
        raise Conflict(
            f"The id {start.id!r} belongs to a {'map' if taken.is_map else 'single run'}. Choose another id."
        )
    if taken.tenant != start.run.tenant:
        raise Conflict(f"The id {start.id!r} belongs to a run of another tenant. Choose another id.")
    if msgspec.json.decode(taken.context or b"{}") != msgspec.json.decode(start.context or b"{}"):
        raise Conflict(f"The id {start.id!r} belongs to a run with another context=. Choose another id.")
