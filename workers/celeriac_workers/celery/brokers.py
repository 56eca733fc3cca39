"""Publishing: straight into our own Redis, or through the user's broker as Celery does it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from celery.events import get_exchange
from celery.utils.nodenames import anon_nodename
from kombu.exceptions import ChannelError

from celeriac_workers.celery import messages
from celeriac_workers.celery.canvas import Canvas
from celeriac_workers.engine.client import PATIENCE
from celeriac_workers.engine.queues import MOST_OFFERED, RedisQueues, shortcut
from celeriac_workers.engine.schema import Due
from celeriac_workers.loops import BackgroundLoop, spawn
from celeriac_workers.telemetry import log

_EVENTS_KEY = "task.multi"
_publisher_loop = BackgroundLoop("celeriac-publisher")


class RedisBroker:
    def __init__(self, app: Any, app_name: str, canvas: Canvas, queues: RedisQueues) -> None:
        self._event_exchange = app.conf.event_exchange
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

    def send_events(self, events: list[dict[str, Any]], hostname: str) -> asyncio.Future[None]:
        headers = {"hostname": hostname}
        message = messages.envelope(events, headers, self._event_exchange, _EVENTS_KEY, delivery_mode=1)
        return self._queues.broadcast(self._event_exchange, _EVENTS_KEY, message)


class AttachedBroker:
    """Jobs take a shortcut where there is one (see `shortcuts.lua`), and else the user's broker.

    That is used on a thread and a connection of our own: under gevent a socket belongs to the thread that
    made it.
    """

    def __init__(self, app: Any, canvas: Canvas, queues: RedisQueues) -> None:
        self._app, self._canvas, self._queues = app, canvas, queues
        self._origin = anon_nodename()
        self._under_way: set[asyncio.Task[None]] = set()
        self._connection: Any = None

    def publish(self, due: list[Due]) -> None:
        by_shortcut = defaultdict(list)
        for one_round in due:
            for job, signature in zip(one_round.jobs, self._canvas.signatures(one_round), strict=True):
                by_shortcut[shortcut(job.kind, job.queue)].append(signature)
        for name, signatures in by_shortcut.items():
            for at in range(0, len(signatures), MOST_OFFERED):
                self._under_way.add(task := spawn(self._route(name, signatures[at : at + MOST_OFFERED])))
                task.add_done_callback(self._under_way.discard)

    async def flush(self) -> None:
        if self._under_way:
            await asyncio.wait(self._under_way, timeout=PATIENCE)

    async def depth(self, queue: str) -> int:
        waiting = await self._queues.shortcut_depth(queue, alone=True)
        return waiting or await _publisher_loop.wait_async(self._depth(queue))

    def send_events(self, events: list[dict[str, Any]], hostname: str) -> asyncio.Future[None]:
        return spawn(_publisher_loop.wait_async(self._send_events(events, hostname)))

    async def _route(self, name: str, signatures: list[dict[str, Any]]) -> None:
        if await self._queues.offer(name, (messages.task_message(s, self._origin) for s in signatures)):
            return
        try:
            await _publisher_loop.wait_async(self._send(signatures))
        except Exception as error:
            log.warning("The broker took no messages (%s). They will be sent again.", type(error).__name__)

    async def _send_events(self, events: list[dict[str, Any]], hostname: str) -> None:
        conf = self._app.conf
        with contextlib.suppress(Exception), self._connected() as connection:  # They are only a view.
            exchange = get_exchange(connection, name=conf.event_exchange)
            self._app.amqp.Producer(connection, auto_declare=False).publish(
                events,
                routing_key=_EVENTS_KEY,
                exchange=exchange,
                declare=[exchange],
                serializer=conf.event_serializer,
                headers={"hostname": hostname},
                delivery_mode=1,
            )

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
