"""Writes that a failover must not forget: a start, a message, a decision, and that an unsafe call began.

Where there are replicas, these go through a client of their own, which answers only once the replicas
have them. If the master is lost before that, they are sent to the next one, like any other op.
"""

import asyncio
import math
import time

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from celeriac_workers.engine import ops
from celeriac_workers.engine.client import OpClient, Unconfirmed
from celeriac_workers.engine.op import Refused
from celeriac_workers.engine.server import is_refusal, online_replicas, read_info, replicas_to_await
from celeriac_workers.engine.wire import ask

_COUNT_LASTS = 2.0
_LONGEST_WAIT = 1.0


class _ReplicatedClient(OpClient):
    async def confirm(self, connection: AbstractConnection) -> None:
        # WAIT follows this connection's writes, and a batch that is sent again may have made none.
        info = await self._replication(connection, write=True)
        if not (wanted := replicas_to_await(info)):
            return
        try:
            reached = await ask(connection, "WAIT", wanted, int(_LONGEST_WAIT * 1000))
        except ResponseError as error:
            if not is_refusal(error):
                raise
            reached = await self._poll(connection, int(info["master_repl_offset"]), wanted)
        if reached < wanted:
            raise Unconfirmed("its replicas are behind")

    async def _replication(self, connection: AbstractConnection, write: bool) -> dict[str, str]:
        [answer] = await self.run(connection, [ops.replication(write=write)])
        return read_info(answer.info)

    async def _poll(self, connection: AbstractConnection, offset: int, wanted: int) -> int:
        """Unasked, a replica reports its offset once a second."""
        deadline, reached = time.monotonic() + 1 + _LONGEST_WAIT, 0
        while reached < wanted and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            reached = sum(
                at >= offset for at, _ in online_replicas(await self._replication(connection, False))
            )
        return reached


class Replicas:
    def __init__(self, client: OpClient) -> None:
        self._client, self._replicated = client, client.another(_ReplicatedClient)
        self._count, self._counted_at = 0, -math.inf
        self._counting: dict[bool, asyncio.Future[ops.Replication]] = {}

    @property
    def none(self) -> bool:
        return self._count == 0 and time.monotonic() - self._counted_at < _COUNT_LASTS

    async def client(self, patient: bool) -> OpClient:
        """The one through which such a write must go."""
        if time.monotonic() - self._counted_at >= _COUNT_LASTS:
            counting = self._counting.get(patient)
            if counting is None or counting.done():
                counting = self._counting[patient] = self._client.call(ops.replication(write=False), patient)
            self._count = replicas_to_await(read_info((await asyncio.shield(counting)).info))
            self._counted_at = time.monotonic()
        return self._replicated if self._count else self._client

    async def have(self, claim: ops.ClaimRef) -> bool:
        """Wait until they have the claim. False if it no longer stands."""
        try:
            await (await self.client(patient=True)).call(ops.confirm(claim=claim))
        except Refused:
            return False
        return True

    async def close(self) -> None:
        await self._replicated.close()
