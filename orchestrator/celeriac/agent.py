"""An agent: a model, a system prompt and tools. Starting it makes a run."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, Unpack

import msgspec
from celery import current_task

from celeriac import earlier, inputs, prompting, settings
from celeriac.builtins import batch
from celeriac.claude import params as parameters
from celeriac.claude.context import user_message
from celeriac.definition import Definition
from celeriac.errors import InvalidInput
from celeriac.maps import submission
from celeriac.maps.map import Map
from celeriac.options import RunOptions
from celeriac.runs.run import Home as RunsHome
from celeriac.runs.run import Run
from celeriac.settings import Settings, ToolName
from celeriac.store.budgets import DEFAULT_BUDGET
from celeriac.store.runs import NewRun, Start
from celeriac.store.schema import RunConfig, RunDoc, new_id, share_of, tags_of
from celeriac_workers import telemetry
from celeriac_workers.celery.binding import Binding
from celeriac_workers.engine.claims import Claim
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools.tool import Tool
from celeriac_workers.tools.toolbox import Toolbox, ToolSource

Output = TypeVar("Output", covariant=True)


class Home(RunsHome, Protocol):
    """What an agent needs of its app."""

    toolbox: Toolbox
    binding: Callable[[], Binding]

    async def why_no_economy(self, tenant: str | None, params: Mapping[str, Any]) -> str | None: ...
    def name_tools(self, entries: Sequence[Any]) -> list[ToolName]: ...
    def find_tools(self, agent: str, names: list[ToolName]) -> list[Tool | ToolSource | dict[str, Any]]: ...


@dataclass(frozen=True)
class _Start:
    id: str
    is_named: bool
    definition: Definition
    settings: Settings
    preview: str
    messages: list[bytes]
    context: bytes
    trace_context: dict[str, str] | None
    lineage: tuple[str | None, str | None]
    """The root and the id of the Celery task that starts it."""


class Agent(Generic[Output]):
    """Made by `app.agent(...)`."""

    def __init__(self, definition: Definition, home: Home, starter: Any) -> None:
        self.name, self.definition = definition.name, definition
        self._home, self._starter = home, starter

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    @property
    def queue(self) -> str:
        """The broker's name for the queue of its turns."""
        binding, named = self._home.binding(), self.definition.queue
        return binding.queue(named) if named else binding.turn_queue

    def start(
        self,
        prompt: prompting.Prompt | None = None,
        *,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        messages: Sequence[Any] = (),
        **options: Unpack[RunOptions],
    ) -> Run[Output]:
        """Returns at once. The same `id` twice starts one run. Tools see `context`; Claude does not.

        `messages` is an earlier conversation, which the prompt follows.
        """
        return self.start_with(self._read(options), prompt, id, context, messages)

    def start_with(
        self,
        given: Settings,
        prompt: prompting.Prompt | None,
        id: str | None,
        context: Mapping[str, Any] | None,
        messages: Sequence[Any] = (),
    ) -> Run[Output]:
        start = self._prepare(given, prompt, id, context, messages)
        engine_loop.wait(self._store(start))
        return self._run(start.id)

    async def astart(
        self,
        prompt: prompting.Prompt | None = None,
        *,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        messages: Sequence[Any] = (),
        **options: Unpack[RunOptions],
    ) -> Run[Output]:
        prepare = partial(self._prepare, self._read(options), prompt, id, context, messages)
        # Attachments are read and shrunk, which takes too long for the caller's loop.
        start = prepare() if isinstance(prompt, str) and not messages else await asyncio.to_thread(prepare)
        await engine_loop.wait_async(self._store(start))
        return self._run(start.id)

    def start_on_commit(
        self,
        prompt: prompting.Prompt | None = None,
        *,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        messages: Sequence[Any] = (),
        using: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run[Output]:
        """Start when Django's transaction commits, and not at all if it rolls back."""
        from django.db import transaction

        start = self._prepare(self._read(options), prompt, id, context, messages)
        transaction.on_commit(lambda: engine_loop.wait(self._store(start)), using=using)
        return self._run(start.id)

    def map(
        self,
        prompts: Iterable[prompting.Prompt],
        *,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        **options: Unpack[RunOptions],
    ) -> Map[Output]:
        """A run for each prompt, `concurrency` at a time. Returns once all prompts are stored.

        `budget` is for the whole, and the agent's own for each item. The same `id` again finishes a
        submission that was cut off.
        """
        own = self._read(options)
        if own.priority is None:
            below = min(self.definition.priority, 0) - submission.PRIORITY_BELOW
            own = msgspec.structs.replace(own, priority=max(below, -1000))
        begun = self._prepare(own, "A map.", id, context, ())

        def start_with(preview: str) -> Start:
            return engine_loop.wait(self._complete(replace(begun, preview=preview, messages=[])))

        budgets = (self.definition.budget.limits(), own.budget)
        submission.submit(self._home.store(), begun.id, start_with, prompts, concurrency, budgets)
        return Map(self._home, begun.id, self.name)

    async def amap(
        self,
        prompts: Iterable[prompting.Prompt],
        *,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        **options: Unpack[RunOptions],
    ) -> Map[Output]:
        """The prompts are read in a thread."""
        return await asyncio.to_thread(
            self.map, prompts, id=id, context=context, concurrency=concurrency, **options
        )

    def signature(
        self,
        prompt: prompting.Prompt | None = None,
        *,
        context: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """A Celery signature whose result is the run's answer, as JSON data. The task's id is the run's.

        In a chain, the previous task's result is the prompt, or follows the one given here.
        """
        own = self._read(options)
        given = {
            "prompt": [] if prompt is None else prompting.to_blocks(prompt),
            "context": self._define(own).encode_context(context).decode(),
            "settings": msgspec.json.encode(own).decode(),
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
        start = await self._complete(self._begin(self.definition, settings.NONE, prompt, claim.job, b"", []))
        await self._home.store().patient.runs.start_sub_agent(claim, start)

    async def upgrade(self, run: RunDoc) -> None:
        """A prompt or a choice of tools that was the run's own stays, with those tools as they are now."""
        store, config = self._home.store(), run.config
        spec = await store.turns.spec(config.spec)
        ours = [*spec.rules, batch.DEFINITION["name"]]
        tools: list[ToolName] = [name for name in spec.rules if name in self._home.toolbox.tools]
        tools += [tool for tool in spec.tools if tool.get("name") not in ours]
        own = Settings(
            system=spec.system or [] if config.own_system else None, tools=tools if config.own_tools else None
        )
        frozen = await asyncio.to_thread(self._define(own).freeze)
        await store.runs.upgrade(run.id, frozen.digest, frozen.spec.unsafe, frozen.encoded)

    def _run(self, run_id: str) -> Run[Output]:
        return Run(self._home, run_id, self.name)

    def _read(self, options: RunOptions) -> Settings:
        return settings.read(self.name, options, self._home.name_tools)

    def _define(self, own: Settings) -> Definition:
        """The agent as one run has it."""
        definition = self.definition
        if own.system is not None:
            definition = replace(definition, system=own.system or None)
        if own.tools is not None:
            definition = replace(definition, tools=self._home.find_tools(self.name, own.tools))
        if (own.budget.get("usd") or definition.budget.usd) and (
            unpriced := definition.unpriced_model(own.model)
        ):
            raise InvalidInput(
                f"The price of {unpriced} is not known, so a budget in dollars cannot hold. Give it "
                "in prices=."
            )
        return definition

    def _prepare(
        self,
        own: Settings,
        prompt: prompting.Prompt | None,
        id: str | None,
        context: Mapping[str, Any] | None,
        messages: Sequence[Any],
    ) -> _Start:
        definition = self._define(own)
        return self._begin(
            definition,
            own,
            prompt,
            id,
            definition.encode_context(context),
            earlier.read(messages) if messages else [],
        )

    def _begin(
        self,
        definition: Definition,
        own: Settings,
        prompt: prompting.Prompt | None,
        id: str | None,
        context: bytes,
        log: list[bytes],
    ) -> _Start:
        run_id = new_id() if id is None else inputs.check_id(id)
        if prompt is None and log and log[-1].startswith(b'{"role":"user"'):
            blocks = msgspec.json.decode(log[-1])["content"]
        else:
            log = [*log, user_message(blocks := prompting.to_blocks("" if prompt is None else prompt))]
        about = {
            "gen_ai.provider.name": "anthropic",
            "gen_ai.agent.name": self.name,
            "gen_ai.conversation.id": run_id,
        }
        request = current_task.request if current_task and current_task.request.id else None
        lineage = (request.root_id or request.id, request.id) if request else (None, None)
        with telemetry.span("invoke_agent", self.name, about) as span:
            return _Start(
                run_id,
                id is not None,
                definition,
                own,
                prompting.preview(blocks),
                log,
                context,
                span.carrier(),
                lineage,
            )

    async def _store(self, start: _Start) -> None:
        await self._home.store().start(await self._complete(start))

    async def _complete(self, start: _Start) -> Start:
        definition, own = start.definition, start.settings
        frozen = definition.frozen or await asyncio.to_thread(definition.freeze)
        config = RunConfig(
            spec=frozen.digest,
            model=own.model or definition.setup.model,
            params=parameters.to_store(definition.setup.params),
            queue=self.queue,
            results_bytes=definition.results_bytes,
            unsafe=frozen.spec.unsafe,
            notify=definition.notify,
            priority=definition.priority if own.priority is None else own.priority,
            share=share_of(own.tenant),
            limits=definition.limits,
            own_system=own.system is not None,
            own_tools=own.tools is not None,
            economy=definition.economy if own.economy is None else own.economy,
        )
        if config.economy and (
            problem := await self._home.why_no_economy(own.tenant, definition.setup.params)
        ):
            raise InvalidInput(f"{problem}.")
        budget = DEFAULT_BUDGET.limits() | definition.budget.limits() | own.budget
        run = NewRun(self.name, start.preview, budget, config, start.trace_context, own.tenant, own.labels)
        run.tags = tags_of(own.tenant, own.labels)
        return Start(
            start.id, run, frozen.encoded, start.messages, start.context, *start.lineage, start.is_named
        )
