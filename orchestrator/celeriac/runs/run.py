"""The handle on a run. It holds only an id, so any process can make one and read it as often as it likes."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from celeriac import inputs, prompting
from celeriac.claude.output import OutputType
from celeriac.errors import InvalidInput, NotFound
from celeriac.events import Event
from celeriac.runs import edits, reasons, transcript, waiting
from celeriac.runs.twins import Work, twins
from celeriac.store.budgets import Budget
from celeriac.store.records import Call, RunInfo, Status, Usage
from celeriac.store.run_store import RunStore
from celeriac.store.schema import RunDoc
from celeriac_workers.engine.schema import place_of
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools.tool import Tool

Output = TypeVar("Output", covariant=True)


class Home(Protocol):
    """What a run needs of its app."""

    def store(self) -> RunStore: ...
    def output_of(self, agent: str) -> OutputType | None: ...
    def tool_named(self, name: str) -> Tool | None: ...
    async def upgrade(self, run: RunDoc) -> None: ...


class Run(Generic[Output]):
    """Each method that reaches Redis has an async twin, whose name begins with `a`."""

    def __init__(self, home: Home, id: str, agent: str, known: RunInfo | None = None) -> None:
        self.id, self.agent, self._home = id, agent, home
        self._same = waiting.SameRun(known)

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.agent}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def _store(self) -> RunStore:
        return self._home.store()

    async def _doc(self) -> RunDoc:
        self._same.check(run := await self._store.runs.get(self.id))
        return run

    async def _info(self) -> RunInfo:
        """Status, reason, usage, budget and times, in one read."""
        self._same.check(info := (await reasons.state(self._store, self.id)).run.info())
        return info

    info, ainfo = twins(_info)

    @property
    def _fixed(self) -> RunInfo:
        """For what never changes."""
        return self._same.known or self.info()

    @property
    def tenant(self) -> str | None:
        return self._fixed.tenant

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._fixed.labels)

    async def _context(self) -> dict[str, Any]:
        stored = await self._store.runs.context(await self._doc())
        return msgspec.json.decode(stored or b"{}", type=dict[str, Any])

    _read_context, acontext = twins(_context)

    @property
    def context(self) -> dict[str, Any]:
        """What was passed as `context=`."""
        return self._read_context()

    @property
    def status(self) -> Status:
        return self.info().status

    @property
    def reason(self) -> str | None:
        """Why it is not moving."""
        return self.info().reason

    @property
    def usage(self) -> Usage:
        return self.info().usage

    def result(self, timeout: float | None = None) -> Output:
        """Wait for the answer. Raises `RunFailed`, `RunCancelled`, `RunPaused` or `TimeoutError`."""
        with waiting.from_any_code() as holds_slot:
            return self._load(
                engine_loop.wait(waiting.answer(self._store, self.id, self._same, timeout, holds_slot))
            )

    async def aresult(self, timeout: float | None = None) -> Output:
        with waiting.from_any_code() as holds_slot:
            return self._load(
                await engine_loop.wait_async(
                    waiting.answer(self._store, self.id, self._same, timeout, holds_slot)
                )
            )

    def _load(self, answer: bytes) -> Output:
        is_program = isinstance(known := self._same.known, RunDoc) and known.config.program
        output = None if is_program else self._home.output_of(self.agent)
        loaded: Output = output.load(answer) if output else msgspec.json.decode(answer)
        return loaded

    def events(
        self,
        after: int | str | None = None,
        follow: bool = True,
        *,
        forever: bool = False,
        sub_agents: bool = False,
    ) -> Iterator[Event]:
        """Every event after the one with that id, until the run ends or pauses; with `forever`, also
        those of its later replies."""
        cursor = waiting.Cursor(self.id, inputs.check_position(after), sub_agents)
        while True:
            with waiting.from_any_code() as holds_slot:
                batch = engine_loop.wait(
                    waiting.next_events(self._store, cursor, self._same, follow, holds_slot, forever)
                )
            if not batch:
                return
            yield from batch

    async def aevents(
        self,
        after: int | str | None = None,
        follow: bool = True,
        *,
        forever: bool = False,
        sub_agents: bool = False,
    ) -> AsyncIterator[Event]:
        cursor = waiting.Cursor(self.id, inputs.check_position(after), sub_agents)
        while True:
            with waiting.from_any_code() as holds_slot:
                batch = await engine_loop.wait_async(
                    waiting.next_events(self._store, cursor, self._same, follow, holds_slot, forever)
                )
            if not batch:
                return
            for event in batch:
                yield event

    async def _messages(self) -> list[dict[str, Any]]:
        """The whole conversation in the API's form, with what compaction has since replaced."""
        messages = await transcript.messages(self._store, self.id)
        await self._doc()
        return messages

    async def _calls(self) -> list[Call]:
        """Every call, with its whole output, or its error and traceback."""
        await self._doc()
        return await self._store.calls.of_run(self.id)

    async def _pending(self) -> list[Call]:
        """The calls that wait for a person or a webhook, here and in sub-agents."""
        return await self._store.approvals.pending(self.id)

    async def _children(self) -> list["Run[Any]"]:
        await self._doc()
        return [
            Run(self._home, child.id, child.agent, child)
            for child in await self._store.runs.children(self.id)
        ]

    def _send(self, text: prompting.Prompt, *, id: str | None = None, interrupt: bool = False) -> Work[None]:
        """Claude reads it at the next turn or, with `interrupt`, now. A run that has ended goes on.

        The same `id` twice sends one message.
        """
        once = None if id is None else f"message {inputs.check_id(id)}"
        return self._store.runs.send(self.id, prompting.to_blocks(text), once, bool(interrupt))

    async def _cancel(self, id: str | None = None, *, by: str | None = None) -> None:
        """Cancel the run and its sub-agents or, given its id, one call."""
        if id is None:
            return await self._store.runs.cancel(self.id, by)
        await self._store.approvals.decide(self.id, id, "cancelled", by)

    async def _resume(self, budget: Budget | None = None) -> None:
        """Continue a paused or failed run. Limits given in `budget` replace the run's."""
        await self._store.budgets.resume(self.id, budget)

    def _approve(
        self, id: str, *, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> Work[None]:
        """Let a call that needs approval run, or run again a call whose outcome is unknown.

        `arguments` replace those of the same name, and Claude is told.
        """
        inputs.expect(InvalidInput, arguments=(arguments, Mapping | None))
        changes = msgspec.json.decode(inputs.encode_value(arguments, "arguments=")[0]) if arguments else None

        async def approve() -> None:
            edited = await self._edit(id, changes) if changes else None
            await self._store.approvals.decide(self.id, id, "approved", by, arguments=edited)

        return approve()

    async def _edit(self, call_id: str, changes: dict[str, Any]) -> str:
        store = self._store
        run, job = await store.runs.get(self.id), await store.calls.job(call_id.partition("~")[0])
        owner = job and (await store.calls.rounds([place_of(job.id)[0]]))[0].scope
        if not (job and owner and (run.root or run.id) in (owner, (await store.runs.get(owner)).root)):
            raise NotFound(f"Run {self.id} has no call {call_id!r}. pending() lists those that wait.")
        old = await store.calls.value(job, "in")
        new = msgspec.json.encode(msgspec.json.decode(old) | changes)
        await asyncio.to_thread(
            edits.check, self._home.tool_named, run, await store.runs.context(run), job, old, new
        )
        return new.decode()

    async def _deny(self, id: str, reason: str | None = None, *, by: str | None = None) -> None:
        await self._store.approvals.decide(self.id, id, "denied", by, reason)

    def _complete(self, id: str, value: Any, *, by: str | None = None) -> Work[None]:
        """Supply the outcome of a call that is deferred, lost or asleep."""
        return self._store.approvals.decide(
            self.id, id, "completed", by, None, inputs.encode_value(value, "The value")
        )

    def fork(self, turn: int | None = None, *, prompt: prompting.Prompt | None = None) -> "Run[Output]":
        """A new run with this one's first `turn` replies and their results. No past tool runs again."""
        return engine_loop.wait(self._fork(turn, prompt))

    async def afork(
        self, turn: int | None = None, *, prompt: prompting.Prompt | None = None
    ) -> "Run[Output]":
        return await engine_loop.wait_async(self._fork(turn, prompt))

    async def _fork(self, turn: int | None, prompt: prompting.Prompt | None) -> "Run[Output]":
        blocks = None if prompt is None else await asyncio.to_thread(prompting.to_blocks, prompt)
        copy = await self._store.exports.fork(self.id, turn, blocks)
        await self._store.imports.restore([copy])
        return Run(self._home, copy.run.id, self.agent)

    async def _export(self) -> str:
        """The run and its sub-agents as JSON Lines, for `app.import_run`."""
        return (await self._store.exports.write(self.id)).decode()

    async def _upgrade(self) -> None:
        """Move a run that waits or has ended to its agent's present system prompt and tools."""
        await self._home.upgrade(await self._doc())

    async def _delete(self) -> None:
        """Stop it if it is live, and remove it with its sub-agents. What it has spent stays counted."""
        await self._store.removal.delete(self.id)

    messages, amessages = twins(_messages)
    calls, acalls = twins(_calls)
    pending, apending = twins(_pending)
    children, achildren = twins(_children)
    send, asend = twins(_send, reads_files=True)
    cancel, acancel = twins(_cancel)
    resume, aresume = twins(_resume)
    approve, aapprove = twins(_approve)
    deny, adeny = twins(_deny)
    complete, acomplete = twins(_complete, reads_files=True)
    export, aexport = twins(_export)
    upgrade, aupgrade = twins(_upgrade)
    delete, adelete = twins(_delete)
