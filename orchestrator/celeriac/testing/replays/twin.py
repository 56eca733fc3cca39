"""A copy of an app on another Redis, so that a replay touches nothing of the real one."""

import dataclasses
from collections.abc import Callable
from typing import Any

from celeriac.agent import Agent
from celeriac.app import Celeriac
from celeriac.builtins.delegate import SubAgent
from celeriac.claude.client import ClientFactory
from celeriac.programs.tool import RunCode, run_code
from celeriac.registry import Registry
from celeriac_workers.tools.tool import Tool

_KEPT_OPTIONS = {"name", "description", "approval", "timeout", "strict", "defer_loading"}


def make_twin(
    real: Registry, url: str, client: ClientFactory, stand_in: Callable[[Tool], Tool] | None
) -> Celeriac:
    """With `stand_in`, that takes the place of each tool, and no hook runs."""
    app = Celeriac("replay", url, client=client)
    twin = app.registry
    twin.history = None
    if not stand_in:
        twin.call_hooks, twin.turn_hooks = real.call_hooks, real.turn_hooks

    def tool_for(tool: Tool) -> Tool:
        if tool.name not in twin.toolbox.tools:
            options = tool.options.model_dump(include=_KEPT_OPTIONS - ({"approval"} if stand_in else set()))
            if isinstance(tool, RunCode):
                twin.add_tool(run_code, options)
            elif isinstance(tool, SubAgent) and not stand_in:
                twin.add_tool(agent_for(tool.agent), options)
            else:
                twin.declare_queue(twin.toolbox.add(stand_in(tool) if stand_in else tool).options.queue)
        return twin.toolbox.tools[tool.name]

    def agent_for(agent: Agent[Any]) -> Agent[Any]:
        if agent.name not in twin.agents:
            was, tools = agent.definition, []
            for entry in was.tools:
                found = [entry] if isinstance(entry, Tool | dict) else real.toolbox.of_source(entry)
                tools += [tool_for(one) if isinstance(one, Tool) else one for one in found]
            setup = dataclasses.replace(
                was.setup,
                params=was.setup.params | ({} if stand_in else {"metadata": {"user_id": agent.name}}),
                tools=twin.toolbox.tools,
                allows=twin.toolbox.checker(tools),
                queue_for=twin.queue_for,
                call_hooks=twin.call_hooks,
                turn_hooks=twin.turn_hooks,
            )
            definition = dataclasses.replace(
                was, tools=tools, toolbox=twin.toolbox, setup=setup, notify=None, queue=None, economy=False
            )
            twin.agents[agent.name] = Agent(definition, twin, twin.starter)
        return twin.agents[agent.name]

    for agent in real.agents.values():
        agent_for(agent)
    for tool in list(real.toolbox.tools.values()):
        tool_for(tool)
    return app
