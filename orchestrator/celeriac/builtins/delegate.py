"""An agent as another's tool. The call starts a run, and waits for it without holding a slot."""

from typing import Any

from celeriac.builtins import refuse
from celeriac_workers.engine.verdicts import Settled
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.options import Queue
from celeriac_workers.tools.tool import Tool


class SubAgent(Tool):
    delegates = True
    agent: Any


def make_delegate(agent: Any, options: dict[str, Any]) -> Tool:
    async def delegate(context: Context, prompt: str) -> Any:
        """
        Args:
            prompt: The whole task. The sub-agent sees nothing else of this conversation.
        """
        await agent.start_for(context._claim, prompt)
        return Settled("RETRY", "waiting: agent")

    refuse(options, queue="It runs where turns do. Give its own tools a queue")
    # Starting it is safe to repeat. What it then does is guarded by its own tools' options.
    tool = SubAgent.from_function(delegate, {"idempotent": True} | options | {"queue": Queue.TURNS})
    tool.agent = agent
    return tool
