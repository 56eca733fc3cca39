"""Users' code around every turn."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import msgspec

from celeriac.claude.context import Context as Conversation
from celeriac.claude.reply import Reply
from celeriac.claude.steps import Stop
from celeriac.store.run_store import RunStore
from celeriac.store.turns import TurnClaim
from celeriac_workers import telemetry
from celeriac_workers.engine.schema import Member
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.hooks import run_all


class TurnHook:
    """For reading. Only a hook that runs after the turn finds `content`, `text`, `calls` and `usage`
    filled."""

    def __init__(self, claim: TurnClaim, conversation: Conversation) -> None:
        self._conversation = conversation
        self.context = Context(claim, None)
        self.run_id, self.agent, self.turn = claim.scope, claim.name, claim.grant.turn
        self.content: list[dict[str, Any]] = []
        self.text = ""
        self.calls: list[tuple[str, Any]] = []
        """The name and the arguments of each, with batches unfolded."""
        self.usage: dict[str, Any] = {}

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """Those of the request."""
        return [msgspec.json.decode(message) for message in self._conversation.messages]

    def stop(self, reason: str) -> NoReturn:
        """Fail the run with this reason. The reply is dropped, and none of its calls runs."""
        raise ToolError(reason)

    def add_reply(self, reply: Reply, members: list[Member], inputs: list[bytes]) -> None:
        self.content, self.text, self.usage = copy.deepcopy(reply.kept), reply.text, dict(reply.usage)
        self.calls = [(m.name, msgspec.json.decode(given)) for m, given in zip(members, inputs, strict=True)]


async def load_context(store: RunStore, claim: TurnClaim) -> None:
    """A turn's claim comes without the run's `context=` and labels, since most turns have no use for them."""
    run = await store.runs.get(claim.scope)
    claim.grant.context, claim.grant.labels = await store.runs.context(run), run.labels


async def objection(hooks: Sequence[Callable[[Any], object]], turn: TurnHook) -> Stop | None:
    def run() -> Stop | None:
        try:
            run_all(hooks, turn)
        except ToolError as error:
            return Stop("failed", f"A hook stopped it: {error}")
        except BaseException as error:
            telemetry.log_failure(f"A hook of the agent '{turn.agent}'", error)
            return Stop(
                "failed", f"A hook raised {type(error).__name__}; see the worker's log. Mend it, then resume."
            )
        return None

    return await asyncio.to_thread(run)
