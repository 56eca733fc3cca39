"""An agent: a model, a system prompt and tools. Starting it makes a run."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec
from celery import current_task

from celeriac import inputs
from celeriac.builtins import batch
from celeriac.builtins.delegate import SubAgent
from celeriac.claude import params as parameters
from celeriac.claude.context import user_message
from celeriac.claude.prices import price_of
from celeriac.claude.tools import offer
from celeriac.errors import InvalidInput
from celeriac.runs.run import Run
from celeriac.store.budgets import DEFAULT_BUDGET, Budget
from celeriac.store.run_store import RunStore
from celeriac.store.runs import NewRun, Start
from celeriac.store.schema import RunConfig, new_id
from celeriac.store.spec import Spec, digest_of
from celeriac.turn.setup import Setup
from celeriac_workers import telemetry
from celeriac_workers.celery.binding import Binding
from celeriac_workers.engine.claims import Claim
from celeriac_workers.loops import engine_loop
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
    setup: Setup
    budget: Budget
    results_bytes: int
    notify: str | None

    @cached_property
    def sub_agents(self) -> list["Agent[Any]"]:
        return [tool.agent for tool in self.tools if isinstance(tool, SubAgent)]

    @cached_property
    def context_keys(self) -> set[str]:
        """Those that a limit is counted `per`, here or in a sub-agent."""
        own = (
            tool.options.per if isinstance(tool, Tool) else getattr(tool, "per", None) for tool in self.tools
        )
        return set(filter(None, own)).union(*(agent.definition.context_keys for agent in self.sub_agents))

    def encode_context(self, context: Mapping[str, Any] | None) -> bytes:
        encoded = inputs.encode_context(context)
        given = msgspec.json.decode(encoded or b"{}") if self.context_keys else {}
        if missing := sorted(key for key in self.context_keys if given.get(key) is None):
            raise InvalidInput(
                f"A tool of the agent '{self.name}' has a limit per {missing[0]!r}, and context= does "
                "not say "
                f"whose run this is. Pass context={{{missing[0]!r}: ...}}."
            )
        return encoded

    def unpriced_model(self) -> str | None:
        below = (agent.definition.unpriced_model() for agent in self.sub_agents)
        setup = self.setup
        return next(filter(None, below), None) if price_of(setup.model, setup.prices) else setup.model


class Home(Protocol):
    """What an agent needs of its app."""

    toolbox: Toolbox
    binding: Callable[[], Binding]

    def store(self) -> RunStore: ...
    def handle(self, run_id: str, agent: str) -> Run[Any]: ...


class _Frozen(NamedTuple):
    spec: Spec
    encoded: bytes
    digest: str


@dataclass(frozen=True)
class _Start:
    id: str
    blocks: list[dict[str, Any]]
    context: bytes
    trace_context: dict[str, str] | None
    lineage: tuple[str | None, str | None]
    """The root and the id of the Celery task that starts it."""


class Agent(Generic[Output]):
    """Made by `app.agent(...)`."""

    def __init__(self, definition: Definition, home: Home, starter: Any) -> None:
        self.name, self.definition = definition.name, definition
        self._home, self._starter = home, starter
        self._frozen: _Frozen | None = None

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    def start(
        self, prompt: inputs.Prompt, *, id: str | None = None, context: Mapping[str, Any] | None = None
    ) -> Run[Output]:
        """Returns at once. The same `id` twice starts one run. Tools see `context`; Claude does not."""
        start = self._prepare(prompt, id, self.definition.encode_context(context))
        engine_loop.wait(self._store(start))
        return self._run(start.id)

    async def astart(
        self, prompt: inputs.Prompt, *, id: str | None = None, context: Mapping[str, Any] | None = None
    ) -> Run[Output]:
        # Attachments are read and shrunk, which takes too long for the caller's loop.
        plain = isinstance(prompt, str)
        start = (
            self._prepare(prompt, id, self.definition.encode_context(context))
            if plain
            else await asyncio.to_thread(self._prepare, prompt, id, self.definition.encode_context(context))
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

        start = self._prepare(prompt, id, self.definition.encode_context(context))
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
            "context": self.definition.encode_context(context).decode(),
        }
        return self._starter.signature(
            (),
            {"agent": self.name, **given},
            queue=self._home.binding().turn_queue,
            argsrepr=f"({self.name})",
            kwargsrepr="{}",
        )

    s = signature

    async def start_for(self, claim: Claim[Any], prompt: str) -> None:
        """As a sub-agent. It is part of a run under way, so it outlasts an outage and a full Redis."""
        start = await self._complete(self._prepare(prompt, claim.job, b""))
        await self._home.store().patient.runs.start_sub_agent(claim, start)

    def _run(self, run_id: str) -> Run[Output]:
        return self._home.handle(run_id, self.name)

    def _prepare(self, prompt: inputs.Prompt, id: str | None, context: bytes) -> _Start:
        run_id = new_id() if id is None else inputs.check_id(id)
        about = {
            "gen_ai.provider.name": "anthropic",
            "gen_ai.agent.name": self.name,
            "gen_ai.conversation.id": run_id,
        }
        request = current_task.request if current_task and current_task.request.id else None
        lineage = (request.root_id or request.id, request.id) if request else (None, None)
        with telemetry.span("invoke_agent", self.name, about) as span:
            return _Start(run_id, inputs.to_blocks(prompt), context, span.carrier(), lineage)

    async def _store(self, start: _Start) -> None:
        await self._home.store().start(await self._complete(start))

    async def _complete(self, start: _Start) -> Start:
        definition, frozen = self.definition, self._frozen or await asyncio.to_thread(self._freeze)
        config = RunConfig(
            spec=frozen.digest,
            model=definition.setup.model,
            params=parameters.to_store(definition.setup.params),
            queue=self._home.binding().turn_queue,
            results_bytes=definition.results_bytes,
            unsafe=frozen.spec.unsafe,
            notify=definition.notify,
        )
        budget = DEFAULT_BUDGET.limits() | definition.budget.limits()
        run = NewRun(self.name, inputs.preview(start.blocks), budget, config, start.trace_context)
        return Start(start.id, run, frozen.encoded, user_message(start.blocks), start.context, *start.lineage)

    def thaw(self) -> None:
        """One of its tools was defined again."""
        self._frozen = None

    def _freeze(self) -> _Frozen:
        """May block, while an MCP server lists its tools."""
        definition, tools, theirs = self.definition, [], []
        for entry in definition.tools:
            if isinstance(entry, dict):
                theirs.append(entry)
            else:
                tools += [entry] if isinstance(entry, Tool) else self._home.toolbox.of_source(entry)
        extra = {
            entry.get("name"): entry
            for entry in theirs
            if entry.get("name") in [t.name for t in tools if t.options.type]
        }
        offered = [entry for entry in theirs if entry.get("name") not in extra]
        offered += [tool.definition | extra.get(tool.name, {}) for tool in tools]
        offered = offer(self.name, [*offered, batch.DEFINITION], definition.setup.params)
        rules = {tool.name: tool.rules() for tool in tools}
        below = [(agent._frozen or agent._freeze()).spec for agent in definition.sub_agents]
        waits = any(
            r.needs_approval or r.ask_if_lost or r.name == "sleep" or (r.timeout or 0) > _SLOW_TIMEOUT
            for r in (rule.member for rule in rules.values())
        )
        spec = Spec(
            system=definition.system,
            tools=offered,
            rules=rules,
            shown={tool.name: showable(tool.parameters.schema) for tool in tools},
            slow=waits or bool(below),
            unsafe=not all(rule.member.safe for rule in rules.values()) or any(spec.unsafe for spec in below),
        )
        encoded = msgspec.json.encode(spec)
        self._frozen = _Frozen(spec, encoded, digest_of(encoded))
        return self._frozen
