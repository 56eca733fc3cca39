"""One request to Claude and its reply, with what the fleet knows and learns of the model."""

from collections.abc import Callable, Mapping

import msgspec

from celeriac.claude import batches
from celeriac.claude import params as parameters
from celeriac.claude.client import Claude
from celeriac.claude.context import Context
from celeriac.claude.facts import UNKNOWN, Facts
from celeriac.claude.prices import Tariff
from celeriac.claude.refusals import after_error, after_result
from celeriac.claude.reply import Reply
from celeriac.claude.request import Tries, build
from celeriac.claude.steps import HandIn, Retry, Step, Stop, after_reply
from celeriac.store.run_store import RunStore
from celeriac.store.schema import Batch
from celeriac.store.spec import Spec
from celeriac.store.turns import TurnClaim
from celeriac.turn.plan import Planner
from celeriac.turn.relay import Relay
from celeriac.turn.setup import Setup
from celeriac_workers.engine.schema import Member
from celeriac_workers.text import digest


class Exchange:
    def __init__(
        self,
        setup: Setup,
        claude: Claude,
        store: RunStore,
        claim: TurnClaim,
        start_early: Callable[[list[tuple[Member, bytes]]], object] | None,
    ) -> None:
        self._setup, self._claude, self._store, self._claim = setup, claude, store, claim
        self.tries = msgspec.json.decode(claim.grant.input or b"{}", type=Tries)
        config = claim.grant.config
        self._model, self._params = config.model or setup.model, config.params
        if config.model is None:
            self._params = parameters.to_store(setup.params)
            store.turns.configure(claim, self._model, self._params)
        self.reply, self._answered = Reply(), False
        self.relay = Relay(store, claim, self.reply, start_early)

    async def may_begin(self) -> bool:
        """If not, the turn now waits in Redis until the API will take its request."""
        self._endpoint = await self._claude.endpoint(self._claim.grant.tenant)
        if not self._claim.grant.watched or self._claim.grant.config.economy:
            return True
        return await self._store.accounts.enter(self._claim, self._endpoint.account(self._model))

    async def ask(self, spec: Spec, context: Context, planner: Planner) -> Step:
        setup, endpoint, model, tries = self._setup, self._endpoint, self._model, self.tries
        params = {"model": model, **parameters.from_store(self._params, setup.params)}
        if setup.output:
            params["output_config"] = {**(params.get("output_config") or {}), "format": setup.output.format}
        facts = await self._claude.facts(endpoint, model) | self._store.accounts.facts(
            self._claim, endpoint.address
        )
        grant = self._claim.grant
        if grant.sent_with:  # The request must come out as the one that was answered.
            facts = msgspec.json.decode(grant.sent_with, type=Facts)
        request = self.request = build(params, spec.system, spec.tools, context, facts, tries)
        result = msgspec.json.decode(grant.reply, type=batches.Result) if grant.reply else None
        if grant.config.economy and not result:
            problem = batches.why_not(endpoint, params)
            return Stop("failed", f"{problem}.") if problem else HandIn()
        if result and not result.message:
            return after_result(result, request, tries)
        tariff = Tariff(model, setup.prices, endpoint.is_regional(model))
        try:
            async with self.relay.streaming(tariff, None if request.cut else planner):
                if result:
                    self.relay.feed({"type": "message_start", "message": result.message})
                else:
                    await endpoint.stream(request, self.relay.feed, self._on_headers)
        except Exception as error:
            if not (self._answered or result):
                self._observe(None)
            return after_error(error, request, tries)
        # Only now is it sure that what was left out was the cause.
        shown = tries.shown | Facts(() if tries.no_summary else tries.guessed[-1:])
        if shown != UNKNOWN:
            self._store.accounts.learn(self._claim, model, endpoint.address, shown)
        return after_reply(self.reply, request, tries)

    async def hand_in(self) -> None:
        """Requests share a batch if one worker can send them with one client and the same headers."""
        grant, request = self._claim.grant, self.request
        body = {name: value for name, value in request.body.items() if name != "stream"}
        batch = Batch(
            model=self._model, betas=",".join(request.betas), agent=self._claim.name, tenant=grant.tenant
        )
        shared = [self._endpoint.account(self._model), batch.betas, grant.config.queue]
        group = digest(
            [shared, self._claude.by_tenant and grant.tenant, "mcp_servers" in body and batch.agent]
        )
        facts = msgspec.json.encode(request.facts).decode()
        await self._store.batches.add(self._claim, group, batch, facts, parameters.to_store(body).encode())

    def _on_headers(self, headers: Mapping[str, str]) -> None:
        self.reply.request_id = headers.get("request-id") or headers.get("x-amzn-requestid")
        self._answered = True
        self._observe(headers)

    def _observe(self, headers: Mapping[str, str] | None) -> None:
        if self._claim.grant.watched or "anthropic-ratelimit-requests-limit" in (headers or ()):
            account, size = self._endpoint.account(self._model), sum(map(len, self.request.context.messages))
            self._store.accounts.observe(self._claim, self._model, account, headers, size)

    async def abandon(self, step: Retry | Stop) -> None:
        await self.relay.flush()
        if isinstance(step, Stop) and step.status == "paused":
            self._claude.forget_client(self._claim.grant.tenant)
        elif isinstance(step, Retry) and step.slows_account:
            account = self._endpoint.account(self._model)
            await self._store.accounts.cool_down(self._claim, self._model, account, step.delay)
