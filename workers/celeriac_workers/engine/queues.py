"""Messages in our Redis: Celery's queues where it is the broker too, and an attached app's shortcuts."""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from celeriac_workers.engine import keys, ops
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.op import MOST_BLOBS
from celeriac_workers.engine.schema import Kind

MOST_OFFERED = MOST_BLOBS
_ASK_AGAIN = 0.25


class Prefixes(NamedTuple):
    """What comes before a queue's name in the key of its list."""

    turn: str
    call: str


def shortcut(kind: Kind, queue: str) -> str:
    return f"{'turn' if kind is Kind.TURN else 'call'}:{queue}"


class RedisQueues:
    def __init__(self, client: OpClient) -> None:
        self._client, self._location = client, client.location
        self._closed_until: dict[str, float] = {}

    def prefixes(self, of_shortcuts: bool) -> Prefixes:
        if not of_shortcuts:
            return Prefixes(self._location.queue_prefix, self._location.queue_prefix)
        turn, call = (
            self._client.prefix + keys.shortcut(shortcut(kind, "")) for kind in (Kind.TURN, Kind.CALL)
        )
        return Prefixes(turn, call)

    def push(self, queue: str, messages: list[bytes]) -> asyncio.Future[None]:
        slices = (messages[at : at + MOST_BLOBS] for at in range(0, len(messages), MOST_BLOBS))
        name = self._location.queue_prefix + queue
        return [self._client.call(ops.push(queue=name, messages=part)) for part in slices][-1]

    async def offer(self, name: str, messages: Iterable[bytes]) -> bool:
        """To a shortcut, up to `MOST_OFFERED`. False if they must go through the broker."""
        if time.monotonic() < self._closed_until.get(name, 0):
            return False
        answer = await self._client.call(ops.offer(name=name, messages=list(messages)))
        if answer == "closed":
            self._closed_until[name] = time.monotonic() + _ASK_AGAIN
        return answer == "taken"

    async def depth(self, queue: str) -> int:
        request = ops.depth(queue=self._location.queue_prefix + queue)
        return (await self._client.call(request, patient=False)).depth

    async def shortcut_depth(self, queue: str, alone: bool) -> int:
        return (await self._client.call(ops.shortcut_depth(queue=queue, alone=alone), patient=False)).depth

    def broadcast(self, exchange: str, key: str, message: bytes) -> asyncio.Future[None]:
        channel = f"{self._location.queue_prefix}/{self._location.db}.{exchange}/{key}"
        return self._client.call(ops.broadcast(channel=channel, message=message))
