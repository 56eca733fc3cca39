"""Calls that wait for a person or a webhook, and decisions on them. `lua/approval.lua` is the other half."""

import asyncio
import getpass
from typing import Literal

from celeriac.errors import Conflict, NotFound
from celeriac.store import ops
from celeriac.store.calls import Calls
from celeriac.store.link import Link
from celeriac.store.records import Call
from celeriac.store.runs import Runs
from celeriac.store.schema import JobDoc, new_id
from celeriac_workers.engine import pieces
from celeriac_workers.engine.op import Refused
from celeriac_workers.text import repair

DecisionKind = Literal["approved", "denied", "completed", "cancelled"]
FOR_A_PERSON = ("approval", "deferred", "lost")


class Approvals:
    def __init__(self, link: Link, runs: Runs, calls: Calls) -> None:
        self._link, self._runs, self._calls = link, runs, calls

    async def pending(
        self, run_id: str, reasons: tuple[str, ...] = FOR_A_PERSON, jobs: list[JobDoc] | None = None
    ) -> list[Call]:
        """Here and in sub-agents. `jobs` are the run's newest calls, if the caller has them."""
        if jobs is None:
            jobs = (await self._calls.whole_round((await self._runs.get(run_id)).round)).calls
        own = await self._calls.describe(run_id, [job for job in jobs if job.why in reasons])
        below = await asyncio.gather(
            *(self.pending(job.child, reasons) for job in jobs if job.child and job.why == "agent")
        )
        return own + [call for calls in below for call in calls]

    async def decide(
        self,
        run_id: str,
        call_id: str,
        decision: DecisionKind,
        by: str | None,
        reason: str | None = None,
        outcome: tuple[bytes, bytes] = (b"", b""),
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
            by=repair(by or _local_user()),
            reason=repair(reason) if reason else None,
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
            raise Conflict(f"Call {call_id} cannot be {decision}: its state is '{refusal.detail}'.") from None


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unknown"
