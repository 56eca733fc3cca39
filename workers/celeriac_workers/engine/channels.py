"""One subscribing connection per process, shared by every waiter in it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from redis.asyncio.connection import AbstractConnection

from celeriac_workers.engine.location import Location
from celeriac_workers.engine.store import OUTAGES
from celeriac_workers.loops import spawn

Listener = Callable[[bytes | None], None]
"""Gets each message, and None whenever the subscription starts, since some may have been missed."""


class Channels:
    def __init__(self, location: Location, prefix: str) -> None:
        self._location, self._prefix = location, prefix
        self._listeners: dict[bytes, list[Listener]] = {}
        self._connection: AbstractConnection | None = None
        self._reader: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def listening(self, name: str, listener: Listener) -> Iterator[None]:
        channel = (self._prefix + name).encode()
        listeners = self._listeners.setdefault(channel, [])
        listeners.append(listener)
        self._reader = self._reader or spawn(self._read())
        self._send("SUBSCRIBE", channel)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[channel]
                self._send("UNSUBSCRIBE", channel)

    def reconnect(self) -> None:
        """Start over, for when the master has moved and this connection cannot tell."""
        if self._reader:
            self._reader.cancel()
            self._connection, self._reader = None, spawn(self._read())

    async def close(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])

    def _send(self, *command: str | bytes) -> None:
        async def send(connection: AbstractConnection) -> None:
            if connection.is_connected:
                with contextlib.suppress(*OUTAGES):  # The reader reconnects and subscribes afresh.
                    await connection.send_command(*command)

        if self._connection:
            spawn(send(self._connection))

    async def _read(self) -> None:
        while True:
            with contextlib.suppress(*OUTAGES):
                async with asyncio.timeout(5):
                    connection = await self._location.connect()
                try:
                    self._connection = connection
                    if self._listeners:
                        self._send("SUBSCRIBE", *self._listeners)
                    while True:
                        kind, channel, data = await connection.read_response()
                        if kind != b"unsubscribe":
                            for listener in list(self._listeners.get(channel, ())):
                                listener(data if kind == b"message" else None)
                finally:
                    await connection.disconnect(nowait=True)
            await asyncio.sleep(0.1)
