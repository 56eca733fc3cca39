"""An agent: a model, a system prompt and tools. Starting it makes a run."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from celeriac import inputs
from celeriac.builtins import batch
from celeriac.errors import DefinitionError
from celeriac.runs.run import Run
from celeriac.store.records import DEFAULT_BUDGET, Budget
from celeriac.store.run_store import RunStore, new_id
from celeriac.store.spec import Spec, freeze
from celeriac.turn.turn import Setup
from celeriac_workers import telemetry
from celeriac_workers.celery.binding import Binding
from celeriac_workers.engine import jobs
from celeriac_workers.engine.script import Answer
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.schema import showable
from celeriac_workers.tools.tool import Tool
from celeriac_workers.tools.toolbox import Toolbox, ToolSource

Output = TypeVar("Output", covariant=True)
_SLOW_TIMEOUT = 240


@dataclass(frozen=True)
class Definition:
    name: str
    description: str
    system: list[dict[str, Any]] | None
    tools: Sequence["Tool | ToolSource | dict[str, Any]"]
    """Ours, servers that list theirs, and the API's own."""
    sub_agents: Sequence["Agent[Any]"]
    setup: Setup
    budget: Budget
    results_bytes: int
    notify: str | None

    def unpriced_model(self) -> str | None:
        below = (agent.definition.unpriced_model() for agent in self.sub_agents)
        return next(filter(None, below), None) if self.setup.price else str(self.setup.params["model"])


@dataclass(frozen=True)
class _Start:
    id: str
    blocks: list[dict[str, Any]]
    context: bytes
    trace: dict[str, str] | None


class Agent(Generic[Output]):
    """Made by `app.agent(...)`."""

    def __init__(
        self, definition: Definition, toolbox: Toolbox, binding: Callable[[], Binding], starter: Any
    ) -> None:
        self.name, self.definition = definition.name, definition
        self._toolbox, self._binding, self._starter = toolbox, binding, starter
        self._frozen: tuple[Spec, str, bytes] | None = None

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    def start(
        self, prompt: inputs.Prompt, *, id: str | None = None, context: Mapping[str, Any] | None = None
    ) -> Run[Output]:
        """Returns at once. The same `id` twice starts one run. Tools see `context`; Claude does not."""
        start = self._prepare(prompt, id, context)
        engine_loop.wait(self._store(start))
        return self._run(start.id)

    async def astart(
        self, prompt: inputs.Prompt, *, id: str | None = None, context: Mapping[str, Any] | None = None
    ) -> Run[Output]:
        # Attachments are read and shrunk, which takes too long for the caller's loop.
        plain = isinstance(prompt, str)
        start = (
            self._prepare(prompt, id, context)
            if plain
            else await asyncio.to_thread(self._prepare, prompt, id, context)
        )
        await engine_loop.wait_async(self._store(start))
        return self._run(start.id)

    def start_on_commit(
        self,
        prompt: inputs.Prompt,
        *,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        using: str | None = None,
    ) -> Run[Output]:
        """Start when Django's transaction commits, and not at all if it rolls back."""
        from django.db import transaction

        start = self._prepare(prompt, id, context)
        transaction.on_commit(lambda: engine_loop.wait(self._store(start)), using=using)
        return self._run(start.id)

    def signature(
        self, prompt: inputs.Prompt | None = None, *, context: Mapping[str, Any] | None = None
    ) -> Any:
        """A Celery signature that starts a run and returns its id, which is the task's.

        In a chain, the previous task's result is the prompt, or follows the one given here.
        """
        given = {
            "prompt": [] if prompt is None else inputs.to_blocks(prompt),
            "context": inputs.encode_context(context).decode(),
        }
        return self._starter.signature(
            (),
            {"agent": self.name, **given},
            queue=self._binding().turn_queue,
            argsrepr=f"({self.name})",
            kwargsrepr="{}",
        )

    s = signature

    def as_tool(self) -> Callable[..., Any]:
        async def delegate(context: Context, prompt: str) -> Any:
            """
            Args:
                prompt: The whole task. The sub-agent sees nothing else of this conversation.
            """
            claim = context._claim
            # The call's id names the child, and one step starts it and parks the call.
            answer = await self._store(self._prepare(prompt, claim.job, None), claim)
            if answer.refused == "depth":
                raise ToolError(
                    f"Sub-agents nest at most {answer.value['detail']} deep. Do this task yourself."
                )
            return jobs.LOST if answer.refused == "stale" else jobs.SETTLED

        return delegate

    def _run(self, run_id: str) -> Run[Output]:
        return Run(lambda: self._binding().connections, run_id, self.name, self.definition.setup.output)

    def _prepare(self, prompt: inputs.Prompt, id: str | None, context: Mapping[str, Any] | None) -> _Start:
        run_id = new_id() if id is None else inputs.check_id(id)
        about = {
            "gen_ai.provider.name": "anthropic",
            "gen_ai.agent.name": self.name,
            "gen_ai.conversation.id": run_id,
        }
        with telemetry.span("invoke_agent", self.name, about) as span:
            return _Start(run_id, inputs.to_blocks(prompt), inputs.encode_context(context), span.carrier())

    async def _store(self, start: _Start, parent: jobs.Claim | None = None) -> Answer:
        definition, binding = self.definition, self._binding()
        spec, digest, frozen = self._frozen or await asyncio.to_thread(self._freeze)
        run = {
            "agent": self.name,
            "queue": binding.turn_queue,
            "prompt": inputs.preview(start.blocks),
            "spec": digest,
            "usage": {},
            "budget": DEFAULT_BUDGET.limits() | definition.budget.limits(),
            "results_bytes": definition.results_bytes,
        }
        optional = {"unsafe": spec.unsafe, "notify": definition.notify, "trace": start.trace}
        args = {"id": start.id, "round": new_id(), "run": run | {k: v for k, v in optional.items() if v}}
        blobs = (frozen, inputs.user_message(start.blocks), start.context)
        if parent:  # Part of a run under way, so it outlasts an outage and a full Redis.
            return await RunStore(binding.connections, patient=True).call(
                "start", args | {"claim": parent.ref}, *blobs
            )
        return await RunStore(binding.connections).change("start", args, *blobs, new_work=True)

    def _freeze(self) -> tuple[Spec, str, bytes]:
        """May block, while an MCP server lists its tools."""
        definition, tools, theirs = self.definition, [], []
        for entry in definition.tools:
            if isinstance(entry, dict):
                theirs.append(entry)
            else:
                tools += [entry] if isinstance(entry, Tool) else self._toolbox.of_source(entry)
        offered = [*theirs, *(tool.definition for tool in tools), batch.DEFINITION]
        names = [tool["name"] for tool in offered if "name" in tool]
        if twice := {name for name in names if names.count(name) > 1}:
            raise DefinitionError(
                f"Agent '{self.name}' has two tools named '{min(twice)}'. Rename or remove one."
            )
        rules = {tool.name: tool.rules() for tool in tools}
        below = [(agent._frozen or agent._freeze())[0] for agent in definition.sub_agents]
        waits = any(
            r.gated or r.ask_if_lost or r.name == "sleep" or (r.timeout or 0) > _SLOW_TIMEOUT
            for r in rules.values()
        )
        spec = Spec(
            system=definition.system,
            tools=offered,
            rules=rules,
            shown={tool.name: showable(tool.parameters.schema) for tool in tools},
            slow=waits or bool(below),
            unsafe=not all(rule.safe for rule in rules.values()) or any(spec.unsafe for spec in below),
        )
        self._frozen = (spec, *freeze(spec))
        return self._frozen
