"""Bringing a run's log up to date for a turn: the last round's results, and messages sent meanwhile."""

import asyncio
import contextlib
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.claude.context import Context, user_message
from celeriac.store.run_store import RunStore
from celeriac.store.spec import Spec
from celeriac.store.turns import TurnClaim
from celeriac.turn.gather import gather
from celeriac_workers import telemetry
from celeriac_workers.engine.schema import place_of

_SMALL_MESSAGE = 500_000
_STORE_WITHIN = 0.025
_CACHE_LIFETIME = 240_000  # Five minutes, less a margin.
_SHORTER = "Your last reply was cut off at its length limit. Give the whole of it again, more briefly."


class Conversation(contextlib.ExitStack):
    def __init__(self, store: RunStore, claim: TurnClaim) -> None:
        super().__init__()
        self._store, self._claim = store, claim
        self._unstored: bytes | None = None
        self._results: dict[int, bytes] = {}

    async def load(self, spec: Spec) -> Context:
        store, claim, grant, memo = self._store, self._claim, self._claim.grant, self._claim.grant.memo
        log = await store.turns.context(claim)
        blocks: list[dict[str, Any]] = []
        if grant.calls:
            round_id, most = place_of(claim.job)[0], grant.config.results_bytes
            blocks, self._results = await gather(
                store, round_id, grant.turn, most, grant.plan, grant.docs, grant.outputs, memo.hold_inbox
            )
        for sent in grant.inbox:
            blocks += msgspec.json.decode(sent)
        if memo.cut_off and not blocks and log[-1].startswith(b'{"role":"assistant"'):
            blocks = [{"type": "text", "text": _SHORTER}]
        if blocks:
            log.append(user_message(blocks))
            if grant.inbox or len(log[-1]) > _SMALL_MESSAGE:
                await store.turns.append(claim, log[-1], self._results)
            else:  # Results alone would come out the same on another attempt, so they can wait for the reply.
                self._unstored = log[-1]
                self.callback(asyncio.get_running_loop().call_later(_STORE_WITHIN, self.store).cancel)
        if not memo.slow and (spec.slow or (grant.calls and grant.waited > _CACHE_LIFETIME)):
            memo = replace(memo, slow=True)
        context = Context(memo, log)
        await asyncio.to_thread(context.count) if context.uncounted() else context.count()
        return context

    def store(self) -> None:
        """Ahead of the turn's next write."""
        if self._unstored:
            storing = self._store.turns.append(self._claim, self._unstored, self._results)
            storing.add_done_callback(telemetry.log_if_failed)
        self._unstored = None
