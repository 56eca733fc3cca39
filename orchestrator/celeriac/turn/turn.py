"""A turn: gather the last round's results, ask Claude, store the reply, and send out its calls."""

import asyncio
import contextlib
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.claude.client import Claude, NoClient
from celeriac.claude.context import Memo, user_message
from celeriac.claude.output import InvalidAnswer
from celeriac.claude.refusals import no_credentials
from celeriac.claude.request import next_memo
from celeriac.claude.steps import MOST_DISCARDS, Compact, HandIn, Keep, Retry, Step, Stop, discard
from celeriac.store.run_store import RunStore
from celeriac.store.schema import new_id
from celeriac.store.turns import TurnClaim
from celeriac.turn.conversation import Conversation
from celeriac.turn.exchange import Exchange
from celeriac.turn.hooks import TurnHook, load_context, objection
from celeriac.turn.members import Members
from celeriac.turn.next_round import NextRound
from celeriac.turn.plan import dump_plan
from celeriac.turn.setup import Setup
from celeriac_workers import telemetry
from celeriac_workers.engine.verdicts import Again, Lost, Settled, Verdict
from celeriac_workers.errors import TooLargeForRedis
from celeriac_workers.text import repair, shorten
from celeriac_workers.tools.call import cancelled_on_stop

_MOST_NUDGES = 2
_NUDGE = "Your last turn ended with no answer. Go on, or give your answer now."


async def take_turn(setup: Setup, claude: Claude, store: RunStore, claim: TurnClaim) -> Verdict:
    with _Turn(setup, claude, store, claim) as turn:
        try:
            with cancelled_on_stop(claim):
                if not await turn.exchange.may_begin():
                    return Settled("RETRY", "waiting: the API's limit")
                step = await turn.ask()
            if isinstance(step, Compact):
                return await turn.commit(step.memo, [step.message])
            if isinstance(step, Keep):
                return await turn.keep(step)
            if isinstance(step, HandIn):
                return await turn.hand_in()
        except asyncio.CancelledError:
            return Lost()
        except NoClient as error:
            telemetry.log_failure("client=", error.__cause__ or error)
            step = no_credentials(error)
        except TooLargeForRedis as error:
            step = Stop("failed", f"{error}, then resume.")
        except Exception as error:
            telemetry.log_failure(f"The turn of run {claim.scope}", error)
            step = discard(
                f"the turn raised {type(error).__name__}; see the worker's log", turn.exchange.tries
            )
        return await turn.give_up(step)


class _Turn(contextlib.ExitStack):
    def __init__(self, setup: Setup, claude: Claude, store: RunStore, claim: TurnClaim) -> None:
        super().__init__()
        self._setup, self._store, self._claim = setup, store, claim
        self._conversation = self.enter_context(Conversation(store, claim))
        self._next = self.enter_context(NextRound(store, claim))
        # A hook that follows the turn must see its calls before any goes out.
        self.exchange = Exchange(
            setup,
            claude,
            store,
            claim,
            None if setup.turn_hooks.after else partial(self._next.send, early=True),
        )

    async def ask(self) -> Step:
        spec = await self._store.turns.spec(self._claim.grant.config.spec)
        self._members = Members(self._store, self._claim, spec, self._setup)
        if lacking := await self._members.lacks_a_key():
            return Retry(f"no worker that takes turns has the tool '{lacking}' yet", self.exchange.tries, 1)
        conversation, hooks = await self._conversation.load(spec), self._setup.turn_hooks
        if hooks:
            await load_context(self._store, self._claim)
            self._shown = TurnHook(self._claim, conversation)
            if not self._claim.grant.reply and (stop := await objection(hooks.before, self._shown)):
                return stop
        return await self.exchange.ask(spec, conversation, self._members.planner())

    async def hand_in(self) -> Verdict:
        self._conversation.store()
        await self.exchange.hand_in()
        return Settled("RETRY", "waiting: batch")

    async def keep(self, step: Keep) -> Verdict:
        reply = self.exchange.reply
        memo, said = next_memo(self.exchange.request, reply, self.exchange.tries), [reply.message()]
        planner = self._members.planner()
        plan = [await planner.add_tool_use(use) for use in reply.of_type("tool_use") if step.then == "call"]
        if hooks := self._setup.turn_hooks.after:
            self._shown.add_reply(reply, planner.members, planner.inputs)
            if stop := await objection(hooks, self._shown):
                return await self.give_up(stop)
        if step.then == "call":
            if not self.exchange.relay.early_calls_fit(planner):
                self._next.start_over()
            await self._members.read_keys(planner)
            round_id = self._next.send(zip(planner.members, planner.inputs, strict=True))
            return await self.commit(
                memo, said, round_id, calls=len(planner.members), plan=dump_plan(plan), inputs=planner.inputs
            )
        if step.then != "finish":
            return await self.commit(memo, said, failure=step.reason)
        output, asked = self._setup.output, self._claim.grant.memo.corrections
        try:
            if output:
                return await self.commit(
                    memo, said, answer=await asyncio.to_thread(output.check, reply.answer)
                )
        except InvalidAnswer as error:
            if asked >= MOST_DISCARDS:
                return await self.give_up(
                    Stop("failed", f"Claude's answer does not fit the output type: {error}")
                )
            correction = f"That answer is not valid: {error}. Give it again, corrected."
        else:
            if reply.answer.strip() or asked >= _MOST_NUDGES or reply.stop_reason == "stop_sequence":
                return await self.commit(memo, said, answer=msgspec.json.encode(reply.answer))
            correction = _NUDGE
        said.append(user_message([{"type": "text", "text": correction}]))
        return await self.commit(replace(memo, corrections=asked + 1), said)

    async def commit(
        self, memo: Memo, said: list[bytes], round_id: str | None = None, **outcome: Any
    ) -> Verdict:
        self._conversation.store()
        await self._store.turns.commit(
            self._claim,
            self.exchange.relay.report(),
            memo,
            "compaction" if self.exchange.request.cut else self.exchange.reply.stop_reason,
            list(filter(None, said)),
            round_id=round_id or new_id(),
            log_length=self.exchange.request.context.end,
            streamed=self.exchange.relay.streamed(),
            **outcome,
        )
        return Settled("FAILURE", "RunFailed") if outcome.get("failure") else Settled()

    async def give_up(self, step: Retry | Stop) -> Verdict:
        """On this attempt: the turn is taken again, by itself or once the run is resumed."""
        run_id = self._claim.scope
        await self.exchange.abandon(step)
        if step.memo:
            self._conversation.store()
            await self._store.turns.revise(self._claim, step.memo)
        if isinstance(step, Retry):
            telemetry.log.warning("Run %s retries its turn in %.1f s: %s", run_id, step.delay, step.note)
            return Again(
                0 if step.slows_account else step.delay, step.note, new_input=msgspec.json.encode(step.tries)
            )
        telemetry.log.warning("Run %s is %s. `celeriac show` gives the reason.", run_id, step.status)
        await self._store.turns.stop(self._claim, step.status, repair(shorten(step.reason, 2000)))
        return Settled("FAILURE", f"Run{step.status.title()}")
