"""A turn's reads and writes. Each write carries the turn's claim."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from celeriac.claude.context import Memo
from celeriac.store import excerpts, keys, log, ops, packed_events
from celeriac.store.link import Link
from celeriac.store.ops import Report as Report
from celeriac.store.ops import TurnGrant as TurnGrant
from celeriac.store.runs import Runs
from celeriac.store.spec import Spec, read_spec
from celeriac_workers.engine import pieces
from celeriac_workers.engine.claims import Claim

TurnClaim = Claim[TurnGrant]
_SPECS_KEPT = 100


class Turns:
    def __init__(self, link: Link, runs: Runs) -> None:
        self._link, self._runs = link, runs
        self._specs: dict[str, Spec] = {}

    async def spec(self, digest: str) -> Spec:
        if digest not in self._specs:
            spec = read_spec(await self._link.value("HGET", keys.specs(), digest))
            if len(self._specs) >= _SPECS_KEPT:
                del self._specs[next(iter(self._specs))]
            self._specs[digest] = spec
        return self._specs[digest]

    async def context(self, claim: TurnClaim) -> list[bytes]:
        """The messages since the last summary. Unless they are large, they came with the claim."""
        grant = claim.grant
        if grant.log:
            return list(map(log.unpack, grant.log))
        return await self._runs.log(claim.scope, grant.memo.context_at, grant.log_length)

    def configure(self, claim: TurnClaim, model: str, params: str) -> None:
        self._link.client.send(ops.configure(claim=claim.ref, model=model, params=params))

    def append(self, claim: TurnClaim, message: bytes, results: Mapping[int, bytes]) -> asyncio.Future[None]:
        """Store the user message that holds the inbox and the round's results, some of which are whole."""
        grant = claim.grant
        shown = _locate(message, grant.log_length, "out", results.items())
        return self._link.client.call(
            ops.append(
                claim=claim.ref,
                at=grant.log_length,
                inbox=len(grant.inbox),
                message=log.pack(message),
                excerpts=shown,
            )
        )

    async def stream(self, claim: TurnClaim, report: Report) -> None:
        await self._link.call(ops.stream(claim=claim.ref, report=report))

    async def commit(
        self,
        claim: TurnClaim,
        report: Report,
        memo: Memo,
        stop_reason: str | None,
        messages: list[bytes],
        *,
        round_id: str,
        calls: int = 0,
        plan: bytes | None = None,
        state: bytes | None = None,
        answer: bytes | None = None,
        failure: str | None = None,
        log_length: int,
        inputs: Sequence[bytes] = (),
        streamed: Mapping[str, str] | None = None,
    ) -> None:
        """Store the reply. That settles the claim, and lets the calls of `round_id` go out.

        `inputs` are theirs, and `streamed` is what its events have said. Neither is kept twice.
        """
        await self._link.call(
            ops.commit(
                claim=claim.ref,
                report=report,
                round=round_id,
                calls=calls,
                memo=memo,
                stop_reason=stop_reason,
                messages=messages if answer else list(map(log.pack, messages)),
                plan=plan,
                state=state,
                answer=answer,
                failure=failure,
                log_length=log_length,
                excerpts=_locate(messages[0], log_length, "in", enumerate(inputs)) if inputs else None,
                pack_events=bool(streamed and messages and streamed == packed_events.spoken(messages[0])),
            )
        )

    async def stop(self, claim: TurnClaim, status: Literal["paused", "failed"], reason: str) -> None:
        await self._link.call(ops.stop(claim=claim.ref, status=status, reason=reason))

    async def revise(self, claim: TurnClaim, memo: Memo) -> None:
        await self._link.call(ops.revise(claim=claim.ref, memo=memo))

    def report_progress(self, claim: Claim[Any], message: str) -> None:
        self._link.client.send(ops.progress(claim=claim.ref, message=message))


def _locate(message: bytes, at: int, name: str, values: Iterable[tuple[int, bytes]]) -> dict[str, str] | None:
    long = ((pieces.field(name, str(n)), v) for n, v in values if excerpts.SHORTEST <= len(v) <= pieces.FIRST)
    return excerpts.locate(message, at, long) or None
