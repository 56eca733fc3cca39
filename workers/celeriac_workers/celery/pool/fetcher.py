"""Fetching from Redis queues: many messages at a time, and never more than there are free slots."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from celeriac_workers.engine.location import OUTAGES, Location, ask
from celeriac_workers.loops import spawn

_BLOCK = 0.25
_MOST_AT_ONCE = 256
_ROOMY = 16  # With this many free slots, one is kept for `offer`.


class Fetcher:
    """A set of queues with its own slots. Turns have one and tools another."""

    def __init__(
        self,
        location: Location,
        queues: Callable[[], list[str]],
        slots: int,
        take: Callable[["Fetcher", str, bytes], None],
        ready: "asyncio.Task[Any]",
    ) -> None:
        self.slots, self.busy, self._asked = slots, 0, 0
        self._location, self._queues, self._take = location, queues, take
        self._freed = asyncio.Event()
        self._open, self._client_id = True, 0
        self._fetcher = spawn(self._fetch(ready))

    def occupy(self) -> None:
        self.busy += 1

    def offer(self, queue: str, message: bytes) -> bool:
        """Take a message directly, if a slot is free beyond those that the fetch under way may fill."""
        taken = self._open and 0 < self._asked < self.slots - self.busy and queue in self._queues()
        if taken:
            self.occupy()
            self._take(self, queue, message)
        return taken

    def free(self) -> None:
        self.busy -= 1
        self._freed.set()

    def resize(self, slots: int) -> None:
        self.slots = slots
        self._freed.set()

    def close(self) -> None:
        self._open = False
        self._freed.set()

    async def interrupt(self) -> None:
        """After `close`, end the wait for messages now. Where the ACL forbids that, it ends by itself."""
        with contextlib.suppress(*OUTAGES):
            connection = await self._location.connect()
            try:
                await ask(connection, "CLIENT", "UNBLOCK", self._client_id)
            finally:
                await connection.disconnect()

    async def drained(self) -> None:
        await asyncio.wait([self._fetcher])
        while self.busy:
            await self._wait_for_a_slot()

    async def _wait_for_a_slot(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    async def _fetch(self, ready: "asyncio.Task[Any]") -> None:
        while self._open and not ready.done():
            await asyncio.wait([ready], timeout=_BLOCK)
        while self._open:
            with contextlib.suppress(*OUTAGES):
                async with asyncio.timeout(5):
                    connection = await self._location.connect()
                try:
                    with contextlib.suppress(ResponseError):
                        self._client_id = await ask(connection, "CLIENT", "ID")
                    while self._open:
                        await self._fetch_once(connection)
                finally:
                    await connection.disconnect(nowait=True)
            await asyncio.sleep(0.1 * self._open)

    async def _fetch_once(self, connection: AbstractConnection) -> None:
        room, queues = min(self.slots - self.busy, _MOST_AT_ONCE), self._queues()
        if room <= 0:
            return await self._wait_for_a_slot()
        if not queues:
            return await asyncio.sleep(_BLOCK)
        random.shuffle(queues)  # Each queue gets to be first.
        self._asked = room - 1 if room >= _ROOMY else room
        try:
            async with asyncio.timeout(10):
                popped = await ask(
                    connection, "BLMPOP", _BLOCK, len(queues), *queues, "RIGHT", "COUNT", self._asked
                )
        finally:
            self._asked = 0
        for message in popped[1] if popped else ():
            self.occupy()
            self._take(self, popped[0].decode(), message)
