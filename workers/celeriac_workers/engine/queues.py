"""Celery's queues and channels, where our Redis is the broker too."""

import asyncio

from celeriac_workers.engine import ops
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.op import MOST_BLOBS


class RedisQueues:
    def __init__(self, client: OpClient) -> None:
        self._client = client

    def push(self, queue: str, messages: list[bytes]) -> asyncio.Future[None]:
        slices = (messages[at : at + MOST_BLOBS] for at in range(0, len(messages), MOST_BLOBS))
        return [self._client.call(ops.push(queue=queue, messages=part)) for part in slices][-1]

    async def depth(self, queue: str) -> int:
        return (await self._client.call(ops.depth(queue=queue), patient=False)).depth

    def broadcast(self, channel: str, message: bytes) -> asyncio.Future[None]:
        return self._client.call(ops.broadcast(channel=channel, message=message))
