"""A worker inside the calling process, for `app.local()` and tests."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from datetime import datetime

from celery.app.trace import trace_task_ret

from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.lifecycle import check_redis
from celeriac_workers.celery.pool.dispatcher import DEFAULT_SLOTS, Dispatcher
from celeriac_workers.celery.pool.other_tasks import OtherTask
from celeriac_workers.loops import engine_loop


@contextlib.contextmanager
def embedded_worker(binding: Binding, slots: int = DEFAULT_SLOTS, grace: float | None = 5) -> Iterator[None]:
    """On leaving, calls under way get `grace` seconds to end. Those that do not are handed back as lost."""
    check_redis(binding)
    worker = _Worker(binding, slots)
    worker.start()
    try:
        yield
    finally:
        engine_loop.wait(worker.stop(grace))


class _Worker:
    def __init__(self, binding: Binding, slots: int) -> None:
        self._binding, self._slots = binding, slots
        self._countdowns: dict[OtherTask, asyncio.TimerHandle] = {}

    def start(self) -> None:
        self._binding.prepare_worker(None, self._queues())
        self._dispatcher = engine_loop.wait(self._make_dispatcher())

    def _queues(self) -> list[str]:
        return [queue.name for queue in self._binding.celery.conf.task_queues]

    async def _make_dispatcher(self) -> Dispatcher:
        return Dispatcher(self._binding, self._queues, self._slots, self._run_other_task)

    async def stop(self, grace: float | None) -> None:
        self._dispatcher.close()
        for task, timer in self._countdowns.items():
            timer.cancel()
            task.release(put_back=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.drain(), grace)

    def _run_other_task(self, task: OtherTask) -> None:
        message = task.message
        headers = message.headers

        def run() -> None:
            request, kind = (
                headers | {"delivery_info": message.delivery_info},
                (message.content_type, message.content_encoding),
            )
            try:
                trace_task_ret(
                    headers["task"], task.id, request, message.body, *kind, app=self._binding.celery
                )
            finally:
                task.release()
                engine_loop.soon(self._dispatcher.free, self._dispatcher.tool_slots)

        def start() -> None:
            del self._countdowns[task]
            task.start()
            self._dispatcher.occupy(self._dispatcher.tool_slots)
            self._dispatcher.threads.submit(run)

        delay = datetime.fromisoformat(headers["eta"]).timestamp() - time.time() if headers.get("eta") else 0
        self._countdowns[task] = asyncio.get_running_loop().call_later(max(delay, 0), start)
        task.free_slot()
