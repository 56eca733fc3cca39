"""Publishing: straight into our own Redis, or through the user's broker as Celery does it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from celery.utils.nodenames import anon_nodename
from kombu.exceptions import ChannelError

from celeriac_workers.engine.jobs import Nudge
from celeriac_workers.engine.store import PATIENCE, Store
from celeriac_workers.loops import spawn
from celeriac_workers.runtime import canvas, wire
from celeriac_workers.telemetry import log


class RedisBroker:
    def __init__(self, app: Any, name: str, store: Store) -> None:
        self._app, self._name, self._store = app, name, store
        self._origin = anon_nodename()
        self.offer: Callable[[str, bytes], bool] = lambda queue, message: False
        """Set by this process's pool, which takes a turn or a lone call with no trip through Redis."""
        self._last: asyncio.Future[Any] | None = None

    def publish(self, nudges: list[Nudge]) -> None:
        by_queue = defaultdict(list)
        for signature in canvas.due_signatures(self._app, self._name, nudges):
            by_queue[signature["options"]["queue"]].append(wire.task_message(signature, self._origin))
        for queue, messages in by_queue.items():
            if (
                len(nudges) == 1
                and nudges[0].job.endswith(("-body", "-0"))
                and self.offer(queue, messages[0])
            ):
                continue
            # Another queue is on an attached app's broker, which its workers' rescuer can reach.
            if queue.startswith(f"{self._name}."):
                self._last = self._store.call("push", {"queue": queue}, *messages, patient=True)

    async def flush(self) -> None:
        if self._last and not self._last.done():
            await asyncio.wait([self._last], timeout=PATIENCE)

    async def depth(self, queue: str) -> int:
        return int((await self._store.call("depth", {"queue": queue})).value["depth"])


class AttachedBroker:
    def __init__(self, app: Any, name: str) -> None:
        self._app, self._name = app, name
        self._due: list[Nudge] = []
        self._sender: asyncio.Task[None] | None = None

    def publish(self, nudges: list[Nudge]) -> None:
        self._due += nudges
        if self._sender is None:
            self._sender = spawn(self._send_all())

    async def flush(self) -> None:
        if self._sender:
            await asyncio.wait([self._sender], timeout=PATIENCE)

    async def depth(self, queue: str) -> int:
        return await asyncio.to_thread(self._depth, queue)

    async def _send_all(self) -> None:
        while self._due:
            due, self._due = self._due, []
            try:
                await asyncio.to_thread(self._send, due)
            except Exception as error:
                log.warning(
                    "The broker took no messages (%s). They will be sent again.", type(error).__name__
                )
        self._sender = None

    def _send(self, nudges: list[Nudge]) -> None:
        with self._app.producer_or_acquire() as producer:
            for signature in canvas.due_signatures(self._app, self._name, nudges):
                signature.apply_async(producer=producer, serializer="json", add_to_parent=False)

    def _depth(self, queue: str) -> int:
        with self._app.pool.acquire(block=True) as connection, connection.channel() as channel:
            try:
                return int(channel.queue_declare(queue, passive=True).message_count)
            except ChannelError:  # On Redis an empty queue does not exist.
                return 0
