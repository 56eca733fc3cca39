"""Celery's task events, for Flower, sent in batches."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any

from celery.utils.time import utcoffset

from celeriac_workers.celery.brokers import AttachedBroker, RedisBroker

_FLUSH_AFTER = 0.05
_MOST_HELD = 30_000  # While Redis is away. Events are a view, and the run keeps the truth.


class TaskEvents:
    def __init__(self, celery: Any, broker: RedisBroker | AttachedBroker, hostname: str) -> None:
        always = bool(celery.conf.worker_send_task_events)
        self.are_wanted: Callable[[], bool] = lambda: always
        self._clock, self._broker, self._hostname = celery.clock, broker, hostname
        self._common = {"hostname": hostname, "pid": os.getpid(), "utcoffset": utcoffset()}
        self._events: list[dict[str, Any]] = []
        self._sending: asyncio.Future[Any] | None = None

    def add(self, kind: str, task_id: str, **fields: Any) -> None:
        if self.are_wanted() and len(self._events) < _MOST_HELD:
            if not self._events:
                asyncio.get_running_loop().call_later(_FLUSH_AFTER, self.flush)
            fields.update(
                self._common, type=kind, uuid=task_id, timestamp=time.time(), clock=self._clock.forward()
            )
            self._events.append(fields)

    def flush(self) -> None:
        if self._sending and not self._sending.done():
            asyncio.get_running_loop().call_later(_FLUSH_AFTER, self.flush)
        elif self._events:
            events, self._events = self._events, []
            self._sending = self._broker.send_events(events, self._hostname)
