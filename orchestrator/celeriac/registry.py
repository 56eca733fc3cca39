"""An app's tools and agents: checking them as they are defined, and finding them again."""

import contextlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import msgspec

from celeriac import as_task, notebooks
from celeriac.agent import Agent
from celeriac.builtins import builtin
from celeriac.builtins.delegate import make_delegate
from celeriac.builtins.read_result import make_read_result
from celeriac.builtins.sleep import make_sleep, sleep
from celeriac.claude.batches import unfit, why_not
from celeriac.claude.client import Claude, ClientFactory, NoClient, default_client
from celeriac.claude.output import OutputType
from celeriac.claude.prices import Price
from celeriac.claude.tools import check as check_tools
from celeriac.errors import DefinitionError, InvalidInput, NotFound
from celeriac.history.settings import History
from celeriac.programs.tool import make_run_code, run_code
from celeriac.runs.run import Run
from celeriac.settings import Settings, ToolName
from celeriac.store.run_store import RunStore
from celeriac.store.schema import RunDoc
from celeriac.turn.plan import BATCH_TOOL
from celeriac.turn.setup import Setup
from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.task_tools import TaskTool, is_task
from celeriac_workers.loops import PerProcess
from celeriac_workers.tools import resources
from celeriac_workers.tools.hooks import Hooks
from celeriac_workers.tools.options import Queue, check_name, client_side_name
from celeriac_workers.tools.tool import Rules, Tool
from celeriac_workers.tools.toolbox import Toolbox, ToolSource


class Registry:
    def __init__(
        self,
        binding: Callable[[], Binding],
        attached_celery: Any,
        client: ClientFactory,
        prices: Mapping[str, Price],
    ) -> None:
        self.toolbox = Toolbox(reserved=frozenset([BATCH_TOOL]))
        self.agents: dict[str, Agent[Any]] = {}
        self.call_hooks, self.turn_hooks = Hooks(), Hooks()
        self.resources: dict[Any, resources.Resource] = {}
        self.client, self.prices = client, prices
        self.claude = PerProcess(lambda: Claude(self.client))
        self.binding, self.attached_celery = binding, attached_celery
        self._store: RunStore | None = None
        self.history: History | None = None
        self.starter: Any = None
        self.sends_notices = True
        self._sites: dict[tuple[str, str], notebooks.Site] = {}
        self._read_result = self.toolbox.add(
            builtin(make_read_result(lambda: self.store().patient), read_only=True)
        )

    def store(self) -> RunStore:
        """This process's, on its present connections."""
        connections = self.binding().connections
        if self._store is None or self._store.connections is not connections:
            if self.history:
                from celeriac.history.store import HistoryStore

                self._store = HistoryStore(connections, self.history.database.get())
            else:
                self._store = RunStore(connections)
        return self._store

    async def why_no_economy(self, tenant: str | None, params: Mapping[str, Any]) -> str | None:
        """A process that only starts runs may be unable to make a client. The worker then looks."""
        if self.client is not default_client:
            with contextlib.suppress(NoClient):
                return why_not(await self.claude.get().endpoint(tenant), params)
        return unfit(params)

    def add_resource(self, function: Callable[[], Any]) -> None:
        resource = resources.Resource(function)
        if not self._is_defined_again("resource", resource.name) and resource.type in self.resources:
            raise DefinitionError(
                f"Two resources have the type {resource.type}. Give one a class of its own."
            )
        for tool in self.toolbox.tools.values():
            if resource.type in getattr(tool.parameters, "hints", ()):
                raise DefinitionError(
                    f"Define the resource '{resource.name}' before the tool '{tool.name}', which takes it."
                )
        self.resources[resource.type] = resource

    def add_tool(self, origin: Any, options: dict[str, Any]) -> Tool:
        scope = resources.in_scope.set(self.resources)
        try:
            return self._add_tool(origin, options)
        finally:
            resources.in_scope.reset(scope)

    def _add_tool(self, origin: Any, options: dict[str, Any]) -> Tool:
        if isinstance(origin, Agent):
            about = (
                origin.definition.description
                or f"Hand a task to the agent '{origin.name}', and get its answer."
            )
            tool = make_delegate(origin, {"name": origin.name, "description": about} | options)
        elif origin is sleep:
            tool = make_sleep(options)
        elif origin is run_code:
            tool = make_run_code(lambda: self.store().patient, options)
        elif is_task(origin):
            tool = TaskTool(origin, self.attached_celery, options)
        elif hasattr(origin, "to_dict") and hasattr(origin, "call"):
            tool = Tool.from_beta_tool(origin, options)
        else:
            tool = Tool.from_function(origin, options)
        self.keep_queues_apart(tool.options.queue, self.agents_queues())
        if self._is_defined_again("tool", tool.name) and tool.name in self.toolbox.tools:
            tool = self.toolbox.replace(tool, origin)
            for agent in self.agents.values():
                agent.definition.frozen = None
        else:
            self.toolbox.add(tool, origin)
        self.declare_queue(tool.options.queue)
        return tool

    def check_agent_name(self, name: str) -> None:
        if not self._is_defined_again("agent", check_name("an agent", name)) and name in self.agents:
            raise DefinitionError(f"There is an agent named '{name}' already. Choose another name.")

    def _is_defined_again(self, kind: str, name: str) -> bool:
        site = notebooks.caller()
        if again := site.repeats(self._sites.setdefault((kind, name), site)):
            self._sites[kind, name] = site
        return again

    def agents_queues(self) -> set[str]:
        return {queue for agent in self.agents.values() if (queue := agent.definition.queue)}

    def keep_queues_apart(self, queue: object, others: Collection[object]) -> None:
        """On our pool a queue has the slots of turns or those of tools."""
        if queue and queue in others and self.attached_celery is None:
            raise DefinitionError(
                f"The queue '{queue}' would hold both an agent's turns and tools. Give one another."
            )

    def declare_queue(self, queue: str | Queue | None) -> None:
        if queue is not Queue.TURNS:
            self.binding().declare_queue(queue)

    def declare_queues(self) -> None:
        named = {tool.options.queue for tool in self.toolbox.tools.values()} | {
            s.queue for s in self.toolbox.sources
        }
        for queue in named | self.agents_queues():
            self.declare_queue(queue)

    def resolve(self, agent: str, entries: Sequence[Any]) -> list[Tool | ToolSource | dict[str, Any]]:
        """An agent's `tools=`. A function that is no tool yet becomes one, with the default options."""
        if not isinstance(entries, list | tuple):
            raise DefinitionError(f"Agent '{agent}': tools= takes a list, as in tools=[search].")
        resolved: list[Tool | ToolSource | dict[str, Any]] = []
        for entry in entries:
            if isinstance(entry, Mapping):
                entry = self._of_the_api(agent, entry)
            elif entry is None:
                raise DefinitionError(f"Agent '{agent}': tools= holds None. Leave it out of the list.")
            elif isinstance(entry, str):
                if entry not in self.toolbox.tools:
                    raise DefinitionError(f"Agent '{agent}': no tool is named {entry!r}. Define it first.")
                entry = self.toolbox.tools[entry]
            elif not any(entry is source for source in self.toolbox.sources):
                entry = self.toolbox.made_from(entry) or self.add_tool(entry, {})
            if entry in resolved:
                raise DefinitionError(
                    f"Agent '{agent}' lists {getattr(entry, 'name', entry)!r} twice. Remove one."
                )
            resolved.append(entry)
        bound = [
            self.toolbox.tools[e["name"]]
            for e in resolved
            if isinstance(e, dict) and client_side_name(e["type"])
        ]
        resolved += [tool for tool in bound if tool not in resolved]
        check_tools(agent, [tool.definition for tool in resolved if isinstance(tool, Tool)])
        return [*resolved, self._read_result]

    def name_tools(self, entries: Sequence[Any]) -> list[ToolName]:
        """A run's `tools=`. Workers have only those that the app defines."""
        names: list[ToolName] = []
        for entry in entries:
            tool = self.toolbox.tools.get(entry) if isinstance(entry, str) else self.toolbox.made_from(entry)
            places = [at for at, source in enumerate(self.toolbox.sources) if source is entry]
            if isinstance(entry, Mapping) or places:
                names.append(places[0] if places else dict(entry))
            elif tool and entry is not None:
                names.append(tool.name)
            else:
                name = getattr(entry, "__name__", entry)
                raise InvalidInput(
                    f"{name!r} is no tool of this app, so no worker has it. Define it with app.tool."
                )
        return names

    def find_tools(self, agent: str, names: list[ToolName]) -> list[Tool | ToolSource | dict[str, Any]]:
        sources = list(self.toolbox.sources)
        return self.resolve(
            agent, [sources[n] if isinstance(n, int) else n for n in names if n != self._read_result.name]
        )

    def tool_named(self, name: str) -> Tool | None:
        """May block, while MCP servers list theirs."""
        if name not in self.toolbox.tools:
            self.toolbox.list_sources()
        return self.toolbox.tools.get(name)

    async def upgrade(self, run: RunDoc) -> None:
        if run.agent not in self.agents:
            raise NotFound(
                f"This app has no agent '{run.agent}' to upgrade run {run.id} to. Import it first."
            )
        await self.agents[run.agent].upgrade(run)

    def _of_the_api(self, agent: str, entry: Mapping[str, Any]) -> dict[str, Any]:
        kind = entry.get("type") or "custom"
        if kind == "custom":
            raise DefinitionError(
                f"Agent '{agent}': the tool {entry.get('name')!r} has no code. Pass its function."
            )
        if kind.startswith(("wait_", "computer_toolset", "browser_toolset")):
            raise DefinitionError(
                f"Agent '{agent}': Celeriac cannot serve a {kind} tool. Offer functions instead."
            )
        fields = {key: value for key, value in entry.items() if key != "cache_control"}
        if name := client_side_name(kind):
            if name not in self.toolbox.tools or self.toolbox.tools[name].options.type != kind:
                raise DefinitionError(
                    f"Agent '{agent}': Claude would call {name}, and there is no code for it. Bind a "
                    "function "
                    f"with @app.tool(type={kind!r})."
                )
            fields["name"] = name
        return fields

    def queue_for(self, rules: Rules) -> str:
        return self.binding().turn_queue if rules.with_turns else self.binding().queue(rules.member.queue)

    def start_pending(self, pending: as_task.Pending) -> Run[Any]:
        context = json.loads(pending.context) if pending.context else None
        own = msgspec.json.decode(pending.settings, type=Settings)
        return self.agents[pending.agent].start_with(own, pending.prompt, pending.id, context)

    def setup_of(self, agent: str) -> Setup | None:
        return self.agents[agent].definition.setup if agent in self.agents else None

    def output_of(self, agent: str) -> OutputType | None:
        return setup.output if (setup := self.setup_of(agent)) else None
