"""A worker inside the calling process, for `app.local()` and tests."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from celery.app.trace import trace_task_ret
from kombu.transport.virtual import Base64

from celeriac_workers.loops import engine_loop
from celeriac_workers.runtime.lifecycle import check_redis
from celeriac_workers.runtime.runner import DEFAULT_SLOTS, Runner
from celeriac_workers.runtime.service import Service
from celeriac_workers.telemetry import log


@contextlib.contextmanager
def embedded_worker(service: Service, slots: int = DEFAULT_SLOTS, grace: float | None = 5) -> Iterator[None]:
    """On leaving, calls under way get `grace` seconds to end. Those that do not are handed back as lost."""
    if warning := engine_loop.wait(check_redis(service)).warning():
        log.warning("%s", warning)
    worker = _Worker(service, slots)
    worker.start()
    try:
        yield
    finally:
        engine_loop.wait(worker.stop(grace))


class _Worker:
    def __init__(self, service: Service, slots: int) -> None:
        self._service, self._slots = service, slots
        self._countdowns: dict[int, tuple[asyncio.TimerHandle, str, dict[str, Any]]] = {}

    def start(self) -> None:
        service = self._service
        service.about = {"queues": self._queues(), **service.work.describe(self._queues())}
        self._runner = engine_loop.wait(self._make_runner())

    def _queues(self) -> list[str]:
        return [queue.name for queue in self._service.celery.conf.task_queues]

    async def _make_runner(self) -> Runner:
        return Runner(self._service, self._queues, self._slots, self._run_other_task)

    async def stop(self, grace: float | None) -> None:
        self._runner.close()
        for lane in self._runner.lanes:
            await lane.interrupt()
        for timer, queue, message in self._countdowns.values():
            timer.cancel()
            self._runner.put_back(queue, message)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._runner.drain(), grace)

    def _run_other_task(self, queue: str, message: dict[str, Any], done: Callable[[], None]) -> None:
        headers = message["headers"]

        def run() -> None:
            request = headers | {"delivery_info": message["properties"]["delivery_info"]}
            body, kind = (
                Base64().decode(message["body"]),
                (message["content-type"], message["content-encoding"]),
            )
            trace_task_ret(headers["task"], headers["id"], request, body, *kind, app=self._service.celery)

        def start() -> None:
            del self._countdowns[id(message)]
            self._runner.threads.submit(run)

        delay = datetime.fromisoformat(headers["eta"]).timestamp() - time.time() if headers.get("eta") else 0
        self._countdowns[id(message)] = (
            asyncio.get_running_loop().call_later(max(delay, 0), start),
            queue,
            message,
        )
        done()
