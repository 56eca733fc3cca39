"""The app: where tools and agents are defined, and where runs are found."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from celery import Celery, Signature, Task
from redis.credentials import CredentialProvider

from celeriac import as_task, inputs
from celeriac.agent import Agent
from celeriac.builtins import notify as notices
from celeriac.claude import batches
from celeriac.claude.client import ClientFactory, default_client
from celeriac.claude.output import OutputType
from celeriac.claude.params import check_params, check_system
from celeriac.claude.prices import Price
from celeriac.claude.request import DEFAULT_MODEL
from celeriac.definition import Definition
from celeriac.errors import ConfigError, DefinitionError, InvalidInput
from celeriac.history.settings import History
from celeriac.job_code import JobCode
from celeriac.local.redis import FOLDER, given_or_private, running_url
from celeriac.options import AgentOptions
from celeriac.queries import Queries
from celeriac.registry import Registry
from celeriac.store.budgets import Budget
from celeriac.turn.gather import DEFAULT_RESULTS_BYTES
from celeriac.turn.hooks import TurnHook
from celeriac.turn.setup import Setup
from celeriac_workers.celery import lifecycle
from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.pool import beside
from celeriac_workers.celery.pool.dispatcher import DEFAULT_SLOTS
from celeriac_workers.celery.pool.embedded import embedded_worker
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.schema import Limit
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools.hooks import CallHook
from celeriac_workers.tools.options import ToolOptions, check_name, check_options
from celeriac_workers.tools.toolbox import ToolSource

T = TypeVar("T")
Maker = TypeVar("Maker", bound=Callable[[], object])
OnCall = TypeVar("OnCall", bound=Callable[[CallHook], object])
OnTurn = TypeVar("OnTurn", bound=Callable[[TurnHook], object])


def _add(hooks: list[Any], hook: T) -> T:
    try:
        inspect.signature(hook).bind(None)  # type: ignore[arg-type]
    except TypeError:
        raise DefinitionError(f"A hook is a function of one argument, which {hook!r} is not.") from None
    hooks.append(hook)
    return hook


class Celeriac(Queries):
    """
    Args:
        name: Keeps apart the keys and queues of apps that share a Redis.
        url: Redis. Defaults to CELERIAC_URL, then to `celery`'s broker if that is Redis.
        celery: An existing Celery app to run on. None of its settings is changed.
        client: Makes the SDK client, sync or async, on workers that take turns. It may take the tenant.
        turn_queue: Where turns go. Defaults to `turns`, or to `celery`'s default queue.
        prices: Prices by model, beside or instead of the built-in ones.
        retention: Prune runs this long after they end. By default they stay.
        history: A SQLAlchemy URL, where ended runs are kept. Defaults to CELERIAC_HISTORY.
        history_after: How long an ended run stays in Redis once it is idle. Ten minutes by default.
        credential_provider: redis-py's, for tokens that expire. It is asked for each new connection.
    """

    def __init__(
        self,
        name: str = "celeriac",
        url: str | None = None,
        celery: Any = None,
        client: ClientFactory | None = None,
        *,
        turn_queue: str | None = None,
        prices: Mapping[str, Price] | None = None,
        retention: timedelta | float | str | None = None,
        history: str | None = None,
        history_after: timedelta | float | str | None = None,
        credential_provider: CredentialProvider | None = None,
    ) -> None:
        inputs.expect(
            DefinitionError,
            url=(url, str | None),
            history=(history, str | None),
            celery=(celery, Celery | None),
            prices=(prices, Mapping | None),
            credential_provider=(credential_provider, CredentialProvider | None),
        )
        if client is not None and not callable(client):
            raise DefinitionError(
                "client= takes a factory, so that each worker makes its own: client=lambda: Anthropic()."
            )
        age = None if retention is None else inputs.read_age(retention)
        if age == 0:
            raise DefinitionError("retention= must be above zero. Leave it out to keep runs.")
        self.name, self._url, self._prices = check_name("an app", name), url, prices or {}
        self._local_url: str | None = None
        self._credential_provider = credential_provider
        self._locations: dict[str, Location] = {}
        registry = self.registry = Registry(
            lambda: self.binding, celery, client or default_client, self._prices
        )
        if history := history or os.environ.get("CELERIAC_HISTORY"):
            after = inputs.read_age(600 if history_after is None else history_after)
            registry.history = History(name, history, after, age)
        elif history_after is not None:
            raise DefinitionError("history_after= needs a history. Give history=, or set CELERIAC_HISTORY.")
        handlers = JobCode(registry, age).handlers()
        self.binding = Binding(name, self._locate, handlers, celery, turn_queue)
        self.celery = self.binding.celery
        lifecycle.watch(self.binding)
        beside.watch()
        registry.starter = as_task.declare(
            self.celery, name, registry.binding, registry.store, registry.start_pending
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # So that Celery's own commands accept `-A module:app`.
            if name.startswith("__") or name == "celery":
                raise AttributeError(name)
            if not hasattr(self.celery, name):
                raise AttributeError(f"'Celeriac' object has no attribute {name!r}", name=name, obj=self)
            return getattr(self.celery, name)

    @overload
    def tool(self, function: T, /, **options: Unpack[ToolOptions]) -> T: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[T], T]: ...
    def tool(self, function: Any = None, /, **options: Any) -> Any:
        """Make a tool of a function, a Celery task or a `@beta_tool`, which is returned unchanged."""

        def register(function: T) -> T:
            self.registry.add_tool(function, options)
            return function

        return register if function is None else register(function)

    def mcp(
        self,
        server: Any,
        *,
        prefix: str = "",
        only: Sequence[str] | None = None,
        trusted: bool = False,
        auth: Any = None,
        headers: Mapping[str, str] | None = None,
        **options: Unpack[ToolOptions],
    ) -> ToolSource:
        """An MCP server's tools, for an agent's `tools`. `server` is a URL or a command.

        Its read-only and idempotent hints count only if `trusted`. `auth` is a bearer token or an
        `httpx2.Auth`. `options` apply to each tool.
        """
        from celeriac_workers.tools.mcp import McpServer

        source = McpServer(server, prefix, only, trusted, auth, headers, dict(options))
        self.registry.toolbox.sources[source] = None
        self.registry.declare_queue(source.queue)
        return source

    @overload
    def agent(self, name: str, *, output: None = None, **options: Unpack[AgentOptions]) -> Agent[str]: ...
    @overload
    def agent(self, name: str, *, output: type[T], **options: Unpack[AgentOptions]) -> Agent[T]: ...
    @overload
    def agent(self, name: str, *, output: object, **options: Unpack[AgentOptions]) -> Agent[Any]: ...
    def agent(
        self,
        name: str,
        *,
        tools: Sequence[Any] = (),
        system: str | Sequence[Mapping[str, Any]] | None = None,
        model: str = DEFAULT_MODEL,
        output: Any = None,
        budget: Budget | None = None,
        description: str = "",
        notify: Any = None,
        results_bytes: int = DEFAULT_RESULTS_BYTES,
        concurrency: int | None = None,
        rate: float | str | None = None,
        priority: int = 0,
        queue: str | None = None,
        economy: bool = False,
        **params: Any,
    ) -> Agent[Any]:
        """Define an agent. Further keywords are Messages API parameters."""
        registry = self.registry
        registry.check_agent_name(name)
        inputs.expect(
            DefinitionError,
            model=(model, str),
            system=(system, str | Sequence | None),
            budget=(budget, Budget | None),
            notify=(notify, Signature | Task | None),
            results_bytes=(results_bytes, int),
            economy=(economy, bool),
        )
        if economy and (problem := batches.unfit(params)):
            raise DefinitionError(f"Agent '{name}': {problem}.")
        if not 2000 <= results_bytes <= 2_000_000:
            raise DefinitionError(f"Agent '{name}': results_bytes must be from 2,000 to 2,000,000.")
        resolved = registry.resolve(name, tools)
        try:  # They are spelt as a tool's are.
            paced = check_options({"name": name, "concurrency": concurrency, "rate": rate, "queue": queue})
        except DefinitionError as error:
            raise DefinitionError(str(error).replace("Tool", "Agent", 1)) from None
        limit = Limit(f"agent/{name}", paced.concurrency, *paced.rate or (None, None))
        registry.keep_queues_apart(
            queue, {"tools", *(tool.options.queue for tool in registry.toolbox.tools.values())}
        )
        registry.declare_queue(queue)
        setup = Setup(
            model=model,
            params=check_params(name, params, AgentOptions.__annotations__),
            output=None if output is None else OutputType(name, output),
            prices=self._prices,
            tools=registry.toolbox.tools,
            allows=registry.toolbox.checker(resolved),
            list_sources=registry.toolbox.list_sources,
            queue_for=registry.queue_for,
            call_hooks=registry.call_hooks,
            turn_hooks=registry.turn_hooks,
        )
        definition = Definition(
            name=name,
            description=description,
            system=check_system(name, system),
            tools=resolved,
            setup=setup,
            budget=budget or Budget(),
            results_bytes=results_bytes,
            notify=None if notify is None else notices.freeze(notify),
            limits=(limit,) if paced.concurrency or paced.rate else (),
            priority=inputs.check_priority(DefinitionError, priority),
            queue=queue,
            economy=economy,
            toolbox=registry.toolbox,
        )
        if definition.budget.usd and (unpriced := definition.unpriced_model()):
            raise DefinitionError(
                f"Agent '{name}' has a budget in dollars, but the price of {unpriced} is not known. "
                "Give it in Celeriac(prices={model: Price(...)}), or budget tokens."
            )
        registry.agents[name] = Agent(definition, registry, registry.starter)
        return registry.agents[name]

    def resource(self, function: Maker) -> Maker:
        """Tools that are defined later get what it returns or yields, by a parameter of that type."""
        self.registry.add_resource(function)
        return function

    def before_call(self, hook: OnCall) -> OnCall:
        return _add(self.registry.call_hooks.before, hook)

    def after_call(self, hook: OnCall) -> OnCall:
        return _add(self.registry.call_hooks.after, hook)

    def before_turn(self, hook: OnTurn) -> OnTurn:
        return _add(self.registry.turn_hooks.before, hook)

    def after_turn(self, hook: OnTurn) -> OnTurn:
        return _add(self.registry.turn_hooks.after, hook)

    @contextlib.contextmanager
    def local(
        self, *, slots: int = DEFAULT_SLOTS, folder: str | os.PathLike[str] = FOLDER
    ) -> Iterator["Celeriac"]:
        """Run a worker inside this process and, unless there is a URL, a private Redis in `folder`."""
        if not isinstance(slots, int) or slots < 1:
            raise InvalidInput(f"slots={slots!r} would run no tool. Give a number from 1.")
        redis = given_or_private(None if self.binding.attached else self.given_url(), folder)
        with redis as url, self.connected_to(url), embedded_worker(self.binding, slots):
            yield self

    @contextlib.contextmanager
    def connected_to(self, url: str | None) -> Iterator[None]:
        """Use this Redis, as store and as broker, for the length of the block."""
        binding, previous_url = self.binding, self._local_url
        self._disconnect()
        self._local_url = url
        if binding.attached:
            self.binding = Binding(self.name, self._locate, binding.handlers)
            self.registry.declare_queues()
        try:
            yield
        finally:
            self._disconnect()
            self.binding, self._local_url = binding, previous_url

    def _disconnect(self) -> None:
        self.binding.disconnect()
        if claude := self.registry.claude.peek():
            engine_loop.wait(claude.close())
            self.registry.claude.reset()

    def given_url(self) -> str | None:
        """None if the app would use a private Redis."""
        url = self._local_url or self._url or os.environ.get("CELERIAC_URL")
        broker = self.celery.conf.broker_url if not url and self.binding.attached else None
        if isinstance(broker, str) and broker.startswith(("redis://", "rediss://", "redis+socket://")):
            return broker.replace("redis+socket://", "unix://").replace("virtual_host=", "db=")
        return url

    def _locate(self) -> Location:
        if url := self.given_url() or running_url(Path(FOLDER)):
            if url not in self._locations:  # It remembers a cluster's nodes.
                is_private = url.startswith("unix://") and url != self._url
                self._locations[url] = Location(
                    url, self.name, None if is_private else self._credential_provider
                )
            return self._locations[url]
        raise ConfigError(
            "No Redis is set. Set CELERIAC_URL or pass url=; or, for a private one, run `celeriac dev` "
            "in this folder or use `with app.local():`."
        )
