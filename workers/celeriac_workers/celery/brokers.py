"""Publishing: straight into our own Redis, or through the user's broker as Celery does it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from celery.utils.nodenames import anon_nodename
from kombu.exceptions import ChannelError

from celeriac_workers.celery import messages
from celeriac_workers.celery.canvas import Canvas
from celeriac_workers.engine.client import PATIENCE
from celeriac_workers.engine.queues import RedisQueues
from celeriac_workers.engine.schema import Due
from celeriac_workers.loops import BackgroundLoop, spawn
from celeriac_workers.telemetry import log

_publisher_loop = BackgroundLoop("celeriac-publisher")


class RedisBroker:
    def __init__(self, app_name: str, canvas: Canvas, queues: RedisQueues) -> None:
        self._prefix, self._canvas, self._queues = f"{app_name}.", canvas, queues
        self._origin = anon_nodename()
        self._last: asyncio.Future[Any] | None = None

    def publish(self, due: list[Due]) -> None:
        by_queue = defaultdict(list)
        for one_round in due:
            for signature in self._canvas.signatures(one_round):
                by_queue[signature["options"]["queue"]].append(messages.task_message(signature, self._origin))
        for queue, encoded in by_queue.items():
            # Another queue is on an attached app's broker, which its workers' rescuer can reach.
            if queue.startswith(self._prefix):
                self._last = self._queues.push(queue, encoded)

    async def flush(self) -> None:
        if self._last and not self._last.done():
            await asyncio.wait([self._last], timeout=PATIENCE)

    async def depth(self, queue: str) -> int:
        return await self._queues.depth(queue)


class AttachedBroker:
    """On a thread and a connection of its own: under gevent a socket belongs to the thread that made it."""

    def __init__(self, app: Any, canvas: Canvas) -> None:
        self._app, self._canvas = app, canvas
        self._due: list[dict[str, Any]] = []
        self._sender: asyncio.Task[None] | None = None
        self._connection: Any = None

    def publish(self, due: list[Due]) -> None:
        self._due += (signature for one_round in due for signature in self._canvas.signatures(one_round))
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

    async def _send(self, signatures: list[dict[str, Any]]) -> None:
        with self._connected() as connection:
            producer = self._app.amqp.Producer(connection, auto_declare=False)
            for signature in signatures:
                self._app.signature(signature).apply_async(
                    producer=producer, serializer="json", add_to_parent=False
                )

    async def _depth(self, queue: str) -> int:
        with self._connected() as connection, connection.channel() as channel:
            try:
                return int(channel.queue_declare(queue, passive=True).message_count)
            except ChannelError:  # On Redis an empty queue does not exist.
                return 0
