"""One subscribing connection per process, shared by every waiter in it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import OutOfMemoryError

from celeriac_workers.engine.location import Location
from celeriac_workers.engine.wire import OUTAGES
from celeriac_workers.loops import spawn

_RETRY = 0.5
Listener = Callable[[bytes | None], None]
"""Gets each message, and None when the subscription starts or is first refused: some may have been missed."""


class Channels:
    def __init__(self, location: Location, prefix: str) -> None:
        self._location, self._prefix = location, prefix
        self._listeners: dict[bytes, list[Listener]] = {}
        self._connection: AbstractConnection | None = None
        self._reader: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self.refused = False
        """From when Redis refuses a subscription until it takes them again."""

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

    def _subscribe_to_all(self) -> None:
        self._retry = None
        if self._listeners:
            self._send("SUBSCRIBE", *self._listeners)

    def _subscribe_later(self) -> None:
        """A full Redis takes no new subscriptions. Those that this connection has must not be lost."""
        was_refused, self.refused = self.refused, True
        for listeners in [] if was_refused else list(self._listeners.values()):
            for listener in list(listeners):
                listener(None)
        self._retry = self._retry or asyncio.get_running_loop().call_later(_RETRY, self._subscribe_to_all)

    async def _read(self) -> None:
        while True:
            with contextlib.suppress(*OUTAGES):
                async with asyncio.timeout(5):
                    connection = await self._location.connect()
                try:
                    self._connection = connection
                    self._subscribe_to_all()
                    while True:
                        try:
                            kind, channel, data = await connection.read_response()
                        except OutOfMemoryError:
                            self._subscribe_later()
                            continue
                        if kind == b"subscribe" and not self._retry:
                            self.refused = False
                        if kind != b"unsubscribe":
                            for listener in list(self._listeners.get(channel, ())):
                                listener(data if kind == b"message" else None)
                finally:
                    await connection.disconnect(nowait=True)
            await asyncio.sleep(0.1)
