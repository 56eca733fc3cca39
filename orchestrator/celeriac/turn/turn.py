"""A turn: gather the last round's results, ask Claude, store the reply, and send out its calls."""

import asyncio
import contextlib
from collections.abc import Iterable

import msgspec
from celery import chord, group
from msgspec.structs import replace

from celeriac.claude import params as parameters
from celeriac.claude import request as requests
from celeriac.claude.client import Claude
from celeriac.claude.prices import price_of
from celeriac.claude.reply import Reply
from celeriac.claude.steps import (
    MOST_DISCARDS,
    Keep,
    Retry,
    Step,
    Stop,
    Tries,
    after_error,
    after_reply,
    discard,
)
from celeriac.inputs import user_message
from celeriac.store.run_store import RunStore
from celeriac.store.schema import new_id
from celeriac.store.turns import TurnClaim
from celeriac.turn.gather import gather
from celeriac.turn.members import Members
from celeriac.turn.plan import dump_plan
from celeriac.turn.relay import Relay
from celeriac.turn.setup import Setup
from celeriac_workers import telemetry
from celeriac_workers.celery.canvas import Draft
from celeriac_workers.engine.schema import Kind, Member, place_of
from celeriac_workers.engine.verdicts import Again, Lost, Settled, Verdict
from celeriac_workers.errors import TooLargeForRedis
from celeriac_workers.text import repair, shorten
from celeriac_workers.tools.call import cancelled_on_stop

_SMALL_MESSAGE = 500_000
_STORE_WITHIN = 0.025
_CACHE_LIFETIME = 240_000  # Five minutes, less a margin.


async def take_turn(setup: Setup, claude: Claude, store: RunStore, claim: TurnClaim) -> Verdict:
    with _Turn(setup, claude, store, claim) as turn:
        try:
            with cancelled_on_stop(claim):
                await turn.load()
                step = await turn.ask()
            if isinstance(step, Keep):
                return await turn.commit(step)
        except asyncio.CancelledError:
            return Lost()
        except TooLargeForRedis as error:
            step = Stop("failed", f"{error}, then resume.")
        except Exception as error:
            telemetry.log_failure(f"The turn of run {claim.scope}", error)
            step = discard(f"the turn raised {type(error).__name__}; see the worker's log", turn.tries)
        return await (turn.retry(step) if isinstance(step, Retry) else turn.stop(step))


class _Turn(contextlib.ExitStack):
    def __init__(self, setup: Setup, claude: Claude, store: RunStore, claim: TurnClaim) -> None:
        super().__init__()
        self._setup, self._claude, self._store, self._claim = setup, claude, store, claim
        self.tries = msgspec.json.decode(claim.grant.input or b"{}", type=Tries)
        self._memo, self._config = claim.grant.memo, claim.grant.config
        if self._config.model is None:
            self._config = replace(self._config, model=setup.model, params=parameters.to_store(setup.params))
            store.turns.configure(claim, setup.model, self._config.params)
        self._model = self._config.model or setup.model
        self._reply = Reply()
        self._relay = Relay(store, claim, self._reply, price_of(self._model, setup.prices), self._start_early)
        self._draft: Draft | None = None
        self._unstored: bytes | None = None

    async def load(self) -> None:
        """Bring the log up to date with the round's results and any messages sent meanwhile."""
        store, claim, grant = self._store, self._claim, self._claim.grant
        self._spec = await store.turns.spec(self._config.spec)
        self._messages = grant.log or await store.runs.log(
            claim.scope, self._memo.context_at, grant.log_length
        )
        blocks = []
        if grant.calls:
            round_id, most = place_of(claim.job)[0], self._config.results_bytes
            blocks = await gather(store, round_id, grant.turn, most, grant.plan, grant.docs, grant.outputs)
        for sent in grant.inbox:
            blocks += msgspec.json.decode(sent)
        if blocks:
            self._messages.append(user_message(blocks))
            if grant.inbox or len(self._messages[-1]) > _SMALL_MESSAGE:
                await store.turns.append(claim, self._messages[-1])
            else:  # Results alone would come out the same on another attempt, so they can wait for the reply.
                self._unstored = self._messages[-1]
                self.callback(
                    asyncio.get_running_loop().call_later(_STORE_WITHIN, self._store_message).cancel
                )
        if self._spec.slow or (grant.calls and grant.waited > _CACHE_LIFETIME):
            self._memo = replace(self._memo, slow=True)

    async def ask(self) -> Step:
        setup, spec, reply, tries = self._setup, self._spec, self._reply, self.tries
        params = {"model": self._model, **parameters.from_store(self._config.params, setup.params)}
        if setup.output:
            params["output_config"] = {**params.get("output_config", {}), "format": setup.output.format}
        request = self._request = requests.build(
            params, spec.system, spec.tools, self._messages, self._memo, tries
        )
        self._members = Members(self._store, self._claim, spec, setup)
        if lacking := await self._members.lacks_a_key():
            return Retry(f"no worker that takes turns has the tool '{lacking}' yet", tries, 1)
        try:
            async with self._relay.streaming(self._model, self._members.planner()):
                await self._claude.stream(request, self._relay.feed)
        except Exception as error:
            return after_error(error, tries, summarizing=request.summarizing)
        limit, pauses = request.body["max_tokens"], self._memo.pauses
        return after_reply(reply, tries, max_tokens=limit, pauses=pauses, summarizing=request.summarizing)

    async def commit(self, step: Keep) -> Verdict:
        reply, output, planner = self._reply, self._setup.output, self._members.planner()
        memo = requests.next_memo(self._memo, self._request, reply, self._messages)
        said, round_id, plan, answer = [reply.message()], new_id(), None, None
        if step.then == "call":
            plan = dump_plan(
                [(use["id"], await planner.add_tool_use(use)) for use in reply.of_type("tool_use")]
            )
            if not self._relay.early_calls_fit(planner):
                self._draft = None
            await self._members.read_keys(planner)
            round_id = self._send(zip(planner.members, planner.inputs, strict=True))
        elif step.then == "finish":
            try:
                answer = (
                    await asyncio.to_thread(output.check, reply.text)
                    if output
                    else msgspec.json.encode(reply.text)
                )
            except ValueError as error:
                if self._memo.corrections >= MOST_DISCARDS:
                    return await self.stop(
                        Stop("failed", f"Claude's answer does not fit the output type: {error}")
                    )
                memo = replace(memo, corrections=self._memo.corrections + 1)
                correction = f"That answer is not valid: {error}. Give it again, corrected."
                said.append(user_message([{"type": "text", "text": correction}]))
        self._store_message()
        await self._store.turns.commit(
            self._claim,
            self._relay.report(),
            memo,
            reply.stop_reason,
            list(filter(None, said)),
            round_id=round_id,
            calls=len(planner.members),
            plan=plan,
            answer=answer,
            log_length=self._memo.context_at + len(self._messages),
        )
        return Settled()

    def _store_message(self) -> None:
        if self._unstored:
            self._store.turns.append(self._claim, self._unstored).add_done_callback(telemetry.log_if_failed)
        self._unstored = None

    def _send(self, members: Iterable[tuple[Member, bytes]], early: bool = False) -> str:
        """Open the next round with these calls. Unless they are `early`, they go out once the reply is
        stored."""
        draft = self._draft = self._draft or self.enter_context(
            self._store.connections.canvas.draft(self._claim, new_id())
        )
        draft.early = early
        calls = [draft.signature(member, given) for member, given in members]
        next_turn = draft.signature(
            Member(name=self._claim.name, kind=Kind.TURN, queue=self._config.queue, safe=True)
        )
        chord(group(calls), next_turn, app=draft, task_id=draft.id).apply_async()
        return draft.id

    def _start_early(self, members: list[tuple[Member, bytes]]) -> None:
        self._send(members, early=True)

    async def retry(self, step: Retry) -> Verdict:
        telemetry.log.warning(
            "Run %s retries its turn in %.1f s: %s", self._claim.scope, step.delay, step.note
        )
        await self._relay.flush()
        if step.slows_fleet:
            await self._store.turns.cool_down(step.delay)
        return Again(step.delay, step.note, new_input=msgspec.json.encode(step.tries))

    async def stop(self, step: Stop) -> Verdict:
        telemetry.log.warning(
            "Run %s is %s. `celeriac show` gives the reason.", self._claim.scope, step.status
        )
        await self._relay.flush()
        if step.status == "paused":
            self._claude.forget_client()
        await self._store.turns.stop(self._claim, step.status, repair(shorten(step.reason, 2000)))
        return Settled()
