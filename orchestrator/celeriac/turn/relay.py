"""While a reply streams: pass its text and usage on to Redis, and start the calls that may start."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from celeriac.claude.prices import Tariff, prompt_tokens
from celeriac.claude.reply import Reply
from celeriac.store.run_store import RunStore
from celeriac.store.turns import Report, TurnClaim
from celeriac.turn.early import EarlyStart
from celeriac.turn.plan import Planner
from celeriac_workers import telemetry
from celeriac_workers.engine.schema import Member
from celeriac_workers.loops import spawn

_EVERY = 0.025
"""A reply that is over sooner than this costs no write but its commit."""


class Relay:
    def __init__(
        self,
        store: RunStore,
        claim: TurnClaim,
        reply: Reply,
        start_early: Callable[[list[tuple[Member, bytes]]], object] | None,
    ) -> None:
        self._store, self._claim, self._reply = store, claim, reply
        self._start_early = start_early
        self._serial = 0
        self._early: EarlyStart | None = None
        self._news = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def streaming(self, tariff: Tariff, planner: Planner | None) -> AsyncIterator[None]:
        """With no planner it is a summary, which is not for watchers and starts no call."""
        self._tariff, self._early, model = (
            tariff,
            EarlyStart(self._reply, planner) if planner else None,
            tariff.model,
        )
        about = {"gen_ai.provider.name": "anthropic", "gen_ai.request.model": model}
        about |= {"gen_ai.conversation.id": self._claim.scope, "gen_ai.agent.name": self._claim.name}
        with telemetry.span("chat", model, about, self._claim.grant.trace_context) as span:
            try:
                yield
            except Exception as error:
                span.fail(type(error).__name__)
                raise
            finally:
                for pending in (self._timer, self._pump):
                    if pending:
                        pending.cancel()
            usage = self._reply.usage
            span.set(
                {
                    "gen_ai.usage.input_tokens": prompt_tokens(usage),
                    "gen_ai.usage.output_tokens": usage.get("output_tokens") or 0,
                }
            )
            span.set({"gen_ai.response.finish_reasons": [str(self._reply.stop_reason)]})

    def feed(self, event: dict[str, Any]) -> None:
        self._reply.feed(event)
        self._news.set()
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_EVERY, self._start_pump)

    def report(self) -> Report:
        self._serial += 1
        news = self._reply.take_news()
        is_counted = self._claim.grant.reply  # A batch does that, as it delivers.
        usage = {} if is_counted else self._tariff.tally(self._reply.usage, self._reply.model)
        return Report(self._serial, usage, news if self._early else [], self._reply.request_id)

    def streamed(self) -> dict[str, str] | None:
        """What the reply's events have said, unless that is too little to be worth packing."""
        said = {kind: "".join(parts) for kind, parts in self._reply.streamed.items()}
        return said if self._early and (self._serial > 2 or sum(map(len, said.values())) > 200) else None

    async def flush(self) -> None:
        if self._reply.usage or self._reply.blocks or self._reply.request_id:
            await self._store.turns.stream(self._claim, self.report())

    def early_calls_fit(self, final: Planner) -> bool:
        return not self._early or self._early.agrees_with(final)

    def _start_pump(self) -> None:
        self._pump = spawn(self._relay_until_cancelled())

    async def _relay_until_cancelled(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if self._early and self._start_early and (ready := await self._early.newly_ready()):
                self._start_early(ready)
            if self._reply.news or not self._serial:
                await self.flush()
            await asyncio.sleep(_EVERY)
