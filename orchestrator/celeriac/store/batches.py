"""The stored side of Message Batches. `lua/batches.lua` is the other half."""

from collections.abc import Sequence
from typing import NamedTuple

from celeriac.store import keys, ops
from celeriac.store.link import Link
from celeriac.store.ops import BatchGrant as BatchGrant
from celeriac.store.schema import Batch, new_id
from celeriac.store.turns import TurnClaim
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.op import Refused
from celeriac_workers.engine.schema import Kind, Member, place_of

JOB = "celeriac.batch"
BatchClaim = Claim[BatchGrant]
Stale = Refused
"""Another worker has the batch now."""


class Result(NamedTuple):
    place: int
    usage: dict[str, float]
    reply: bytes


class Batches:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def add(self, claim: TurnClaim, group: str, batch: Batch, facts: str, request: bytes) -> None:
        """The turn then waits, and its claim is settled."""
        member = Member(name=JOB, kind=Kind.BATCH, index=0, queue=claim.grant.config.queue, safe=True)
        await self._link.call(
            ops.add_request(
                claim=claim.ref,
                group=group,
                facts=facts,
                request=request,
                round=new_id(),
                batch=batch,
                member=member,
            )
        )

    async def requests(self, claim: BatchClaim) -> dict[int, bytes]:
        """By place, without those that were dropped."""
        key, places = keys.requests(place_of(claim.job)[0]), range(claim.grant.batch.size)
        found = await self._link.values([("HGET", key, place) for place in places])
        return {place: request for place, request in enumerate(found) if request}

    async def has_undelivered(self, claim: BatchClaim) -> bool:
        return bool(int(await self._link.value("HLEN", keys.batched(place_of(claim.job)[0]))))

    async def note_try(self, claim: BatchClaim, count: int | None) -> None:
        await self._link.change(ops.try_batch(claim=claim.ref, count=count))

    async def record(self, claim: BatchClaim, api_id: str) -> None:
        await self._link.call(ops.record_batch(claim=claim.ref, api_id=api_id))

    async def deliver(self, claim: BatchClaim, results: Sequence[Result]) -> None:
        if results:
            places, usages, replies = map(list, zip(*results, strict=True))
            await self._link.call(ops.deliver(claim=claim.ref, places=places, usages=usages, replies=replies))
