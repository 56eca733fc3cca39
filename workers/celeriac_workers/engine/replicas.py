"""Before a call that is unsafe to repeat, replicas must know that it started.

Otherwise a failover could bring back a Redis in which it never did. WAIT blocks its
connection, so this has one of its own.
"""

import asyncio
import contextlib

from redis.asyncio.connection import AbstractConnection

from celeriac_workers.engine import ops
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.location import OUTAGES, ask
from celeriac_workers.engine.server import read_info, replicas_to_await


class Replicas:
    def __init__(self, client: OpClient) -> None:
        self._client = client
        self._connection: AbstractConnection | None = None
        self._in_use = asyncio.Lock()
        self._count: int | None = None

    @property
    def none(self) -> bool:
        return self._count == 0

    async def have(self, claim: ops.ClaimRef) -> bool:
        """Wait until they have the claim. False if it no longer stands."""
        while self._count != 0:
            async with self._in_use:
                with contextlib.suppress(*OUTAGES):
                    async with asyncio.timeout(5):
                        connection = await self._count_replicas()
                        [refusal] = await self._client.run(connection, [ops.confirm(claim=claim)])
                        if refusal or await ask(connection, "WAIT", self._count, 1000) >= self._count:
                            return not refusal
                await self.close()
            await asyncio.sleep(0.1)
        return True

    async def count_again(self) -> None:
        async with self._in_use:
            try:
                await self._count_replicas()
            except OUTAGES:
                await self.close()

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.disconnect(nowait=True)

    async def _count_replicas(self) -> AbstractConnection:
        if not (self._connection and self._connection.is_connected):
            self._connection = await self._client.location.connect()
        self._count = replicas_to_await(await read_info(self._connection, "replication"))
        return self._connection
