"""Calls that wait for a person or a webhook, and decisions on them. `lua/approval.lua` is the other half."""

import asyncio
import getpass
import math
from typing import Literal

from celeriac.errors import Conflict, NotFound
from celeriac.store import ops
from celeriac.store.calls import Calls
from celeriac.store.link import Link
from celeriac.store.maps import Maps
from celeriac.store.records import Call
from celeriac.store.runs import Runs
from celeriac.store.schema import JobDoc, RunDoc, new_id
from celeriac_workers.engine import pieces
from celeriac_workers.engine.op import Refused
from celeriac_workers.text import repair

DecisionKind = Literal["approved", "denied", "completed", "cancelled"]
FOR_A_PERSON = ("approval", "deferred", "lost")
_RUNS_AT_ONCE = 200


class Approvals:
    def __init__(self, link: Link, runs: Runs, calls: Calls, maps: Maps) -> None:
        self._link, self._runs, self._calls, self._maps = link, runs, calls, maps

    async def pending(self, run_id: str, reasons: tuple[str, ...] = FOR_A_PERSON) -> list[Call]:
        """Here and in sub-agents."""
        found = await self.waiting(await self._runs.get(run_id), reasons)
        described = await asyncio.gather(*(self._calls.describe(run.id, jobs) for run, jobs in found))
        return [call for calls in described for call in calls]

    async def waiting(
        self,
        run: RunDoc,
        reasons: tuple[str, ...],
        jobs: list[JobDoc] | None = None,
        enough: float = math.inf,
    ) -> list[tuple[RunDoc, list[JobDoc]]]:
        """Each run with its calls. `jobs` are the first one's newest calls, if the caller has them."""
        found: list[tuple[RunDoc, list[JobDoc]]] = []
        level, below = [(run, (await self._calls.whole_round(run.round)).calls if jobs is None else jobs)], []
        if run.items and (run.asks or reasons == ("sleep",)):
            below += await self._maps.open_items(run.id)
        while level:
            for owner, calls in level:
                found += [(owner, own)] if (own := [job for job in calls if job.why in reasons]) else []
                enough -= len(own)
                below += [
                    job.child
                    for job in calls
                    if job.child and job.why == "agent" and (job.counted or reasons == ("sleep",))
                ]
            children, below = (
                await self._runs.many(below[:_RUNS_AT_ONCE] if enough > 0 else []),
                below[_RUNS_AT_ONCE:],
            )
            rounds = await self._calls.whole_rounds([child.round for child in children])
            level = [(child, whole.calls) for child, whole in zip(children, rounds, strict=True)]
        return found

    async def decide(
        self,
        run_id: str,
        call_id: str,
        decision: DecisionKind,
        by: str | None,
        reason: str | None = None,
        outcome: tuple[bytes, bytes] = (b"", b""),
        arguments: str | None = None,
    ) -> None:
        """`outcome` is the output and the attachments that complete the call."""
        call, _, question = repair(call_id).partition("~")
        output, media = (pieces.cut(value) if value else [] for value in outcome)
        request = ops.decide(
            id=run_id,
            request=new_id(),
            call=call,
            question=int(question) if question.isdecimal() else 0 if question else None,
            decision=decision,
            by=repair(by or local_user()),
            reason=repair(reason) if reason else None,
            arguments=arguments,
            output=output,
            media=media,
        )
        try:
            await self._link.change(request)
        except Refused as refusal:
            if refusal.why == "no_call":
                raise NotFound(
                    f"Run {run_id} has no call {call_id!r}. pending() lists those that wait."
                ) from None
            state = (
                f"it was {refusal.detail}" if " by " in refusal.detail else f"its state is '{refusal.detail}'"
            )
            raise Conflict(f"Call {call_id} cannot be {decision}: {state}.") from None


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unknown"
