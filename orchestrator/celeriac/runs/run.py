"""The handle on a run. It holds only an id, so any process can make one and read it as often as it likes."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

from celeriac import inputs
from celeriac.claude.output import OutputType
from celeriac.events import Event
from celeriac.runs import reasons, transcript, waiting
from celeriac.store.approvals import DecisionKind
from celeriac.store.budgets import Budget
from celeriac.store.records import Call, RunInfo, Status, Usage
from celeriac.store.run_store import RunStore
from celeriac_workers.loops import engine_loop

Output = TypeVar("Output", covariant=True)


class Run(Generic[Output]):
    def __init__(
        self,
        store: Callable[[], RunStore],
        id: str,
        agent: str,
        output_of: Callable[[str], OutputType | None],
    ) -> None:
        self.id, self.agent = id, agent
        self._get_store, self._output_of = store, output_of

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.agent}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def _store(self) -> RunStore:
        return self._get_store()

    def info(self) -> RunInfo:
        """Status, reason, usage, budget and times, in one read."""
        return engine_loop.wait(reasons.state(self._store, self.id)).run.info()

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
            return self._load(engine_loop.wait(waiting.answer(self._store, self.id, timeout, holds_slot)))

    async def aresult(self, timeout: float | None = None) -> Output:
        with waiting.from_any_code() as holds_slot:
            return self._load(
                await engine_loop.wait_async(waiting.answer(self._store, self.id, timeout, holds_slot))
            )

    def _load(self, answer: bytes) -> Output:
        output = self._output_of(self.agent)
        loaded: Output = output.load(answer) if output else msgspec.json.decode(answer)
        return loaded

    def events(self, after: int | str | None = None, follow: bool = True) -> Iterator[Event]:
        """Every event after the one with that id, until the run ends or pauses."""
        seen = inputs.check_position(after)
        while True:
            with waiting.from_any_code() as holds_slot:
                batch = engine_loop.wait(waiting.next_events(self._store, self.id, seen, follow, holds_slot))
            if not batch:
                return
            seen = batch[-1].id
            yield from batch

    async def aevents(self, after: int | str | None = None, follow: bool = True) -> AsyncIterator[Event]:
        seen = inputs.check_position(after)
        while True:
            with waiting.from_any_code() as holds_slot:
                batch = await engine_loop.wait_async(
                    waiting.next_events(self._store, self.id, seen, follow, holds_slot)
                )
            if not batch:
                return
            seen = batch[-1].id
            for event in batch:
                yield event

    def messages(self) -> list[dict[str, Any]]:
        """The whole conversation in the API's form, with what compaction has since replaced."""
        return engine_loop.wait(transcript.messages(self._store, self.id))

    def calls(self) -> list[Call]:
        """Every call, with its whole output, or its error and traceback."""
        engine_loop.wait(self._store.runs.get(self.id))
        return engine_loop.wait(self._store.calls.of_run(self.id))

    def pending(self) -> list[Call]:
        """The calls that wait for a person or a webhook, here and in sub-agents."""
        return engine_loop.wait(self._store.approvals.pending(self.id))

    def children(self) -> list["Run[Any]"]:
        children = engine_loop.wait(self._store.runs.children(self.id))
        return [Run(self._get_store, child.id, child.agent, self._output_of) for child in children]

    def send(self, text: inputs.Prompt) -> None:
        """Claude reads it at the next turn. A run that has ended goes on."""
        engine_loop.wait(self._store.runs.send(self.id, inputs.to_blocks(text)))

    def cancel(self, id: str | None = None, *, by: str | None = None) -> None:
        """Cancel the run and its sub-agents or, given its id, one call."""
        if id is None:
            engine_loop.wait(self._store.runs.cancel(self.id, by))
        else:
            self._decide(id, "cancelled", by)

    def resume(self, budget: Budget | None = None) -> None:
        """Continue a paused or failed run. Limits given in `budget` replace the run's."""
        engine_loop.wait(self._store.budgets.resume(self.id, budget))

    def approve(self, id: str, *, by: str | None = None) -> None:
        """Let a call that needs approval run, or run again a call whose outcome is unknown."""
        self._decide(id, "approved", by)

    def deny(self, id: str, reason: str | None = None, *, by: str | None = None) -> None:
        self._decide(id, "denied", by, reason)

    def complete(self, id: str, value: Any, *, by: str | None = None) -> None:
        """Supply the outcome of a call that is deferred, lost or asleep."""
        self._decide(id, "completed", by, None, inputs.encode_value(value, "The value"))

    def _decide(
        self,
        id: str,
        decision: DecisionKind,
        by: str | None,
        reason: str | None = None,
        outcome: tuple[bytes, bytes] = (b"", b""),
    ) -> None:
        engine_loop.wait(self._store.approvals.decide(self.id, id, decision, by, reason, outcome))

    def fork(self, turn: int | None = None, *, prompt: inputs.Prompt | None = None) -> "Run[Output]":
        """A new run with this one's first `turn` replies and their results. No past tool runs again."""
        blocks = None if prompt is None else inputs.to_blocks(prompt)
        copy = engine_loop.wait(self._store.exports.fork(self.id, turn, blocks))
        engine_loop.wait(self._store.imports.restore([copy]))
        return Run(self._get_store, copy.run.id, self.agent, self._output_of)

    def export(self) -> str:
        """The run and its sub-agents as JSON Lines, for `app.import_run`."""
        return engine_loop.wait(self._store.exports.write(self.id)).decode()
