"""Our Celery pool: a `Dispatcher` for turns and calls, and its threads for any other task."""

from functools import partial
from typing import Any

from celery import signals
from celery.bootsteps import RUN
from celery.concurrency.base import BasePool, apply_target

from celeriac_workers.celery import lifecycle
from celeriac_workers.celery.pool.dispatcher import Dispatcher
from celeriac_workers.celery.pool.other_tasks import OtherTask
from celeriac_workers.loops import engine_loop
from celeriac_workers.telemetry import log


class Pool(BasePool):
    body_can_be_buffer = True
    signal_safe = False

    def on_start(self) -> None:
        self.app.conf.broker_transport_options["fetched_by_pool"] = True
        self._dispatcher: Dispatcher | None = None
        self._stopping = False
        self._undelivered: dict[OtherTask, None] = {}
        self._unstarted: dict[OtherTask, None] = {}
        self._by_id: dict[str | None, list[OtherTask]] = {}
        signals.worker_ready.connect(self._begin)
        signals.worker_shutting_down.connect(self._stop_fetching)

    def _begin(self, sender: Any, **_: Any) -> None:
        async def begin() -> None:
            [binding] = [s for s in lifecycle.serving() if s.celery is self.app]
            queues = self.app.amqp.queues
            self._dispatcher = Dispatcher(
                binding, lambda: list(queues.consume_from), self.limit, self._hand_to_celery
            )

        self._consumer = sender
        engine_loop.wait(begin())

    def _hand_to_celery(self, task: OtherTask) -> None:
        """Any other task goes through Celery's consumer, with its countdowns, acks and rate limits."""
        self._undelivered[task] = None
        if self._stopping:
            return self._put_back_undelivered()
        self._consumer.call_soon(self._deliver, task)

    def _deliver(self, task: OtherTask) -> None:
        if self._undelivered.pop(task, self) is self:
            return
        self._unstarted[task] = None
        self._by_id.setdefault(task.id, []).append(task)
        task.on_release = partial(self._forget, task)
        try:
            consumer = self._consumer.task_consumer
            task.message.accept = consumer.accept
            consumer.on_message(task.message)
        except Exception as error:
            log.warning(
                "Celery could not take task %s (%s). It goes back to its queue.",
                task.id,
                type(error).__name__,
            )
            if task in self._unstarted:
                task.release(put_back=True)
        task.free_slot()

    def _forget(self, task: OtherTask) -> None:
        if self._unstarted.pop(task, self) is not self:
            self._by_id[task.id].remove(task)
            if not self._by_id[task.id]:
                del self._by_id[task.id]

    def _put_back_undelivered(self) -> None:
        while self._undelivered:
            task, _ = self._undelivered.popitem()
            task.release(put_back=True)
            task.free_slot()

    def flush(self) -> None:
        """Celery has dropped the tasks that it had yet to start, as it does when it loses its connection."""
        self._put_back_undelivered()
        for task in list(self._unstarted):
            task.release(put_back=True)

    def on_apply(
        self,
        target: Any,
        args: Any = (),
        kwargs: Any = None,
        callback: Any = None,
        accept_callback: Any = None,
        correlation_id: str | None = None,
        **_: Any,
    ) -> None:
        assert self._dispatcher
        dispatcher = self._dispatcher
        for task in self._by_id.get(correlation_id, [])[:1]:
            self._forget(task)
            task.start()
        engine_loop.soon(dispatcher.occupy, dispatcher.tool_slots)

        def run() -> None:
            try:
                apply_target(target, args, kwargs, callback, accept_callback)
            finally:
                engine_loop.soon(dispatcher.free, dispatcher.tool_slots)

        dispatcher.threads.submit(run)

    def terminate_job(self, pid: int, signal: Any = None) -> None:
        """A thread cannot be killed. Calls are stopped through their claims instead."""

    def grow(self, n: int = 1) -> None:
        self.limit += n
        if self._dispatcher:
            engine_loop.soon(self._dispatcher.resize, self.limit)

    def shrink(self, n: int = 1) -> None:
        self.grow(-n)

    def _stop_fetching(self, how: str, **_: Any) -> None:
        if self._dispatcher:
            engine_loop.soon(self._dispatcher.close)

    def on_stop(self) -> None:
        self._stopping = True
        self.flush()
        # Celery 5.5 stops the pool for a cold shutdown before it says so, while its consumer still runs.
        if self._dispatcher and not (lifecycle.is_cold_shutdown() or self._consumer.blueprint.state == RUN):
            engine_loop.wait(self._dispatcher.drain())
