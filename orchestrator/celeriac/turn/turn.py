"""A turn: gather the last round's results, ask Claude, store the reply, and send out its calls."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.claude import request as requests
from celeriac.claude.client import Claude
from celeriac.claude.output import OutputType
from celeriac.claude.prices import Price
from celeriac.claude.reply import Reply
from celeriac.claude.steps import (
    MOST_DISCARDS,
    Halt,
    Keep,
    Retry,
    Step,
    Tries,
    after_error,
    after_reply,
    discard,
)
from celeriac.inputs import user_message
from celeriac.store.run_store import RunStore, new_id
from celeriac.store.spec import Spec, read_spec
from celeriac.turn.gather import gather
from celeriac.turn.members import Members
from celeriac.turn.plan import dump_plan
from celeriac.turn.relay import Relay
from celeriac_workers import telemetry
from celeriac_workers.engine import jobs
from celeriac_workers.engine.jobs import Claim, Verdict
from celeriac_workers.text import repair, shorten
from celeriac_workers.tools.call import cancelled_on_stop
from celeriac_workers.tools.tool import Tool

_CACHE_LIFETIME = 240_000  # Five minutes, less a margin.
_specs: dict[str, Spec] = {}


@dataclass(frozen=True)
class Setup:
    """What a turn takes from the worker's own definition of the agent. Only the spec is frozen."""

    params: dict[str, Any]
    output: OutputType | None
    price: Price | None
    tools: dict[str, Tool]
    queue_for: Callable[[str], str]


async def take_turn(setup: Setup, claude: Claude, store: RunStore, claim: Claim) -> Verdict:
    turn = _Turn(setup, claude, store, claim)
    try:
        with cancelled_on_stop(claim):
            await turn.load()
            step = await turn.ask()
        if isinstance(step, Keep):
            return await turn.commit(step)
    except asyncio.CancelledError:
        return jobs.LOST
    except Exception as error:
        telemetry.log_failure(f"The turn of run {claim.scope}", error)
        step = discard(f"the turn raised {type(error).__name__}; see the worker's log", turn.tries)
    return await (turn.retry(step) if isinstance(step, Retry) else turn.halt(step))


class _Turn:
    def __init__(self, setup: Setup, claude: Claude, store: RunStore, claim: Claim) -> None:
        self._setup, self._claude, self._store, self._claim = setup, claude, store, claim
        self.tries = msgspec.json.decode(claim.input or b"{}", type=Tries)
        self._memo = msgspec.convert(claim.grant["memo"], requests.Memo)
        self._reply = Reply()
        self._relay = Relay(store, claim, self._reply, setup.price)

    async def load(self) -> None:
        """Bring the log up to date with the round's results and any messages sent meanwhile."""
        claim, grant = self._claim, self._claim.grant
        inbox_at = 2 + grant["log"]
        outcomes_at = inbox_at + grant["inbox"]
        self._messages, blocks = claim.blobs[2:inbox_at], []
        self._spec = await _load_spec(self._store, grant["spec"])
        if "gather" in grant:
            round_id = claim.job.rpartition("-")[0]
            blocks = await gather(
                self._store, round_id, grant["turn"], grant["gather"], claim.blobs[outcomes_at:]
            )
        for sent in claim.blobs[inbox_at:outcomes_at]:
            blocks += msgspec.json.decode(sent)
        if blocks:
            args = {"claim": claim.ref, "at": self._memo.live + len(self._messages), "inbox": grant["inbox"]}
            self._messages.append(user_message(blocks))
            stored = self._store.connections.client.call("append", args, self._messages[-1], patient=True)
            if grant["inbox"]:  # Results alone would come out the same on another attempt.
                await stored
        if self._spec.slow or ("gather" in grant and grant["waited"] > _CACHE_LIFETIME):
            self._memo = replace(self._memo, slow=True)

    async def ask(self) -> Step:
        setup, spec, reply, tries = self._setup, self._spec, self._reply, self.tries
        params = setup.params
        if setup.output:
            params = params | {
                "output_config": {**params.get("output_config", {}), "format": setup.output.format}
            }
        request = self._request = requests.build(
            params, spec.system, spec.tools, self._messages, self._memo, tries
        )
        self._members = Members(self._store, self._claim.scope, spec, setup.tools, setup.queue_for)
        try:
            async with self._relay.streaming(params["model"], self._members.planner()):
                await self._claude.stream(request, self._relay.feed)
        except Exception as error:
            return after_error(error, tries, summarizing=request.summarizing)
        limit, pauses = request.body["max_tokens"], self._memo.pauses
        return after_reply(reply, tries, max_tokens=limit, pauses=pauses, summarizing=request.summarizing)

    async def commit(self, step: Keep) -> Verdict:
        reply, planner = self._reply, self._members.planner()
        memo = requests.next_memo(self._memo, self._request, reply, self._memo.live + len(self._messages))
        plan = correction = answer = b""
        if step.then == "call":
            plan = dump_plan(
                [(use["id"], await planner.add_tool_use(use)) for use in reply.of_type("tool_use")]
            )
        elif step.then == "finish":
            try:
                answer = (
                    self._setup.output.check(reply.text)
                    if self._setup.output
                    else msgspec.json.encode(reply.text)
                )
            except ValueError as error:
                if self._memo.corrections >= MOST_DISCARDS:
                    return await self.halt(
                        Halt("failed", f"Claude's answer does not fit the output type: {error}")
                    )
                memo = replace(memo, corrections=self._memo.corrections + 1)
                correction = user_message(
                    [
                        {
                            "type": "text",
                            "text": f"That answer is not valid: {error}. Give it again, corrected.",
                        }
                    ]
                )
        args = self._relay.report() | {"memo": memo, "members": planner.members, "stop": reply.stop_reason}
        args |= {"round": self._relay.round_for(planner) or new_id(), "model": reply.model}
        await self._store.call("commit", args, reply.message(), plan, correction, answer, *planner.inputs)
        return jobs.SETTLED

    async def retry(self, step: Retry) -> Verdict:
        telemetry.log.warning(
            "Run %s retries its turn in %.1f s: %s", self._claim.scope, step.delay, step.note
        )
        await self._relay.flush()
        if step.slows_fleet:
            await self._store.call("cool_down", {"delay": step.delay})
        return jobs.again(step.delay, step.note, counts=False, new_input=msgspec.json.encode(step.tries))

    async def halt(self, step: Halt) -> Verdict:
        telemetry.log.warning(
            "Run %s is %s. `celeriac show` gives the reason.", self._claim.scope, step.status
        )
        await self._relay.flush()
        if step.status == "paused":
            self._claude.forget_client()
        args = {"claim": self._claim.ref, "status": step.status, "reason": repair(shorten(step.reason, 2000))}
        await self._store.call("halt", args)
        return jobs.SETTLED


async def _load_spec(store: RunStore, digest: str) -> Spec:
    if digest not in _specs:
        [stored] = await store.values(("HGET", "specs", digest))
        if len(_specs) >= 100:
            del _specs[next(iter(_specs))]
        _specs[digest] = read_spec(stored)
    return _specs[digest]
