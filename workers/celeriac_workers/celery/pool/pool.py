"""Our Celery pool: a `Dispatcher` for turns and calls, and its threads for any other task."""

from collections.abc import Callable
from typing import Any

from celery import signals
from celery.concurrency.base import BasePool, apply_target
from celery.worker import state as worker_state

from celeriac_workers.celery import compat, lifecycle
from celeriac_workers.celery.pool.dispatcher import Dispatcher
from celeriac_workers.loops import engine_loop


class Pool(BasePool):
    body_can_be_buffer = True
    signal_safe = False

    def on_start(self) -> None:
        self.app.conf.broker_transport_options["fetched_by_pool"] = True
        self._dispatcher: Dispatcher | None = None
        self._stopping = False
        self._undelivered: dict[int, Callable[[], None]] = {}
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

    def _hand_to_celery(self, queue: str, message: dict[str, Any], done: Callable[[], None]) -> None:
        """Any other task goes through Celery's consumer, with its countdowns, acks and rate limits."""

        def put_back() -> None:
            assert self._dispatcher
            engine_loop.soon(self._dispatcher.put_back, queue, message)
            done()

        def deliver() -> None:
            if self._undelivered.pop(id(message), None):
                try:
                    compat.deliver(self._consumer, queue, message)
                except Exception:
                    put_back()
                else:
                    done()

        if self._stopping:
            return put_back()
        self._undelivered[id(message)] = put_back
        self._consumer.call_soon(deliver)

    def on_apply(
        self,
        target: Any,
        args: Any = (),
        kwargs: Any = None,
        callback: Any = None,
        accept_callback: Any = None,
        **_: Any,
    ) -> None:
        assert self._dispatcher
        fetcher = self._dispatcher.tool_fetcher
        engine_loop.soon(fetcher.occupy)

        def run() -> None:
            try:
                apply_target(target, args, kwargs, callback, accept_callback)
            finally:
                engine_loop.soon(fetcher.free)

        self._dispatcher.threads.submit(run)

    def terminate_job(self, pid: int, signal: Any = None) -> None:
        """A thread cannot be killed. Calls are stopped through their claims instead."""

    def grow(self, n: int = 1) -> None:
        self.limit += n
        if self._dispatcher:
            engine_loop.soon(self._dispatcher.tool_fetcher.resize, self.limit)

    def shrink(self, n: int = 1) -> None:
        self.grow(-n)

    def _stop_fetching(self, how: str, **_: Any) -> None:
        if self._dispatcher:
            engine_loop.soon(self._dispatcher.close)

    def on_stop(self) -> None:
        self._stopping = True
        while self._undelivered:
            self._undelivered.popitem()[1]()
        # After a cold shutdown, what still runs is handed back when the process leaves the fleet.
        cold = worker_state.should_terminate is not None and worker_state.should_terminate is not False
        if self._dispatcher and not cold:
            engine_loop.wait(self._dispatcher.drain())
