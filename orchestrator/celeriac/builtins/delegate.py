"""An agent as another's tool. The call starts a run, and waits for it without holding a slot."""

from collections.abc import Awaitable, Callable
from typing import Any

from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.verdicts import Settled
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.options import Queue
from celeriac_workers.tools.tool import Tool


class SubAgent(Tool):
    delegates = True


def make_delegate(start: Callable[[Claim[Any], str], Awaitable[None]], options: dict[str, Any]) -> Tool:
    async def delegate(context: Context, prompt: str) -> Any:
        """
        Args:
            prompt: The whole task. The sub-agent sees nothing else of this conversation.
        """
        await start(context._claim, prompt)
        return Settled()

    # Starting it is safe to repeat. What it then does is guarded by its own tools' options.
    return SubAgent.from_function(delegate, {"queue": Queue.TURNS, "idempotent": True} | options)
