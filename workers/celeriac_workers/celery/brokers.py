"""Publishing: straight into our own Redis, or through the user's broker as Celery does it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from celery.utils.nodenames import anon_nodename
from kombu.exceptions import ChannelError

from celeriac_workers.celery import canvas, messages
from celeriac_workers.engine.client import PATIENCE, OpClient
from celeriac_workers.engine.jobs import Due
from celeriac_workers.loops import BackgroundLoop, spawn
from celeriac_workers.telemetry import log

_publisher_loop = BackgroundLoop("celeriac-publisher")


class RedisBroker:
    def __init__(self, app: Any, name: str, client: OpClient) -> None:
        self._app, self._name, self._client = app, name, client
        self._origin = anon_nodename()
        self.offer: Callable[[str, bytes], bool] = lambda queue, message: False
        """Set by this process's pool, which takes a turn or a lone call with no trip through Redis."""
        self._last: asyncio.Future[Any] | None = None

    def publish(self, nudges: list[Due]) -> None:
        by_queue = defaultdict(list)
        for signature in canvas.due_signatures(self._app, self._name, nudges):
            by_queue[signature["options"]["queue"]].append(messages.task_message(signature, self._origin))
        for queue, encoded in by_queue.items():
            if len(nudges) == 1 and nudges[0].job.endswith(("-body", "-0")) and self.offer(queue, encoded[0]):
                continue
            # Another queue is on an attached app's broker, which its workers' rescuer can reach.
            if queue.startswith(f"{self._name}."):
                self._last = self._client.call("push", {"queue": queue}, *encoded, patient=True)

    async def flush(self) -> None:
        if self._last and not self._last.done():
            await asyncio.wait([self._last], timeout=PATIENCE)

    async def depth(self, queue: str) -> int:
        return int((await self._client.call("depth", {"queue": queue})).value["depth"])


class AttachedBroker:
    """On a thread and a connection of its own: under gevent a socket belongs to the thread that made it."""

    def __init__(self, app: Any, name: str) -> None:
        self._app, self._name = app, name
        self._due: list[Due] = []
        self._sender: asyncio.Task[None] | None = None
        self._connection: Any = None

    def publish(self, nudges: list[Due]) -> None:
        self._due += nudges
        if self._sender is None:
            self._sender = spawn(self._send_all())

    async def flush(self) -> None:
        if self._sender:
            await asyncio.wait([self._sender], timeout=PATIENCE)

    async def depth(self, queue: str) -> int:
        return await _publisher_loop.wait_async(self._depth(queue))

    async def _send_all(self) -> None:
        while self._due:
            due, self._due = self._due, []
            try:
                await _publisher_loop.wait_async(self._send(due))
            except Exception as error:
                log.warning(
                    "The broker took no messages (%s). They will be sent again.", type(error).__name__
                )
        self._sender = None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        connection, self._connection = self._connection or self._app.connection_for_write(), None
        try:
            yield connection
        except Exception:
            connection.collect()
            raise
        self._connection = connection

    async def _send(self, nudges: list[Due]) -> None:
        with self._connected() as connection:
            producer = self._app.amqp.Producer(connection, auto_declare=False)
            for signature in canvas.due_signatures(self._app, self._name, nudges):
                signature.apply_async(producer=producer, serializer="json", add_to_parent=False)

    async def _depth(self, queue: str) -> int:
        with self._connected() as connection, connection.channel() as channel:
            try:
                return int(channel.queue_declare(queue, passive=True).message_count)
            except ChannelError:  # On Redis an empty queue does not exist.
                return 0
