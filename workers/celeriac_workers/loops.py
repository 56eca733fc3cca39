"""Event loops on background threads.

Redis and Claude are spoken to in coroutines, written once. Plain callers wait for them here,
async callers await them, and a forked child starts with loops of its own.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import uvloop

T = TypeVar("T")
log = logging.getLogger("celeriac")


class PerProcess(Generic[T]):
    """A value made on first use, and made again in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A child keeps its parent's value alive: collecting it would close what the parent uses.
        self._by_process: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._by_process:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._by_process:
                    self._by_process[pid] = self._make()
        return self._by_process[pid]

    def peek(self) -> T | None:
        return self._by_process.get(os.getpid())

    def reset(self) -> None:
        self._by_process.pop(os.getpid(), None)


def _under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def start_thread(target: Callable[[], object], name: str) -> None:
    """Start a real daemon thread, even where gevent has turned threads into greenlets."""
    if _under_gevent():
        sys.modules["gevent.monkey"].get_original("_thread", "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


class _ThreadPerCall(concurrent.futures.ThreadPoolExecutor):
    """For `asyncio.to_thread`: unbounded, and a call that never returns does not hold up exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        start_thread(run, "celeriac-helper")
        return future


class BackgroundLoop:
    def __init__(self, name: str) -> None:
        self._name = name
        self._loop = PerProcess(self._start)

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = uvloop.new_event_loop()
        loop.set_default_executor(_ThreadPerCall())

        def run() -> None:
            while True:  # asyncio lets these two out of the loop, from any task that raises them.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

        start_thread(run, self._name)
        return loop

    @property
    def is_started(self) -> bool:
        return self._loop.peek() is not None

    def running_task(self) -> "asyncio.Task[Any] | None":
        return asyncio.current_task(self._loop.get())

    def soon(self, callback: Callable[..., object], *args: Any) -> None:
        self._loop.get().call_soon_threadsafe(callback, *args)

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop.get())

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return wait_for(self.submit(work))

    async def wait_async(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(work))


def wait_for(future: concurrent.futures.Future[T]) -> T:
    try:
        if _under_gevent():
            _yield_until_done(future)
        return future.result()
    finally:
        future.cancel()  # Ctrl-C must not leave the work running.


def _yield_until_done(future: concurrent.futures.Future[Any]) -> None:
    """Let other greenlets run meanwhile. An async watcher is gevent's way to be woken by a thread."""
    import gevent

    hub = gevent.get_hub()
    with hub.loop.async_() as watcher:
        waiter = gevent.hub.Waiter()
        watcher.start(waiter.switch, None)
        future.add_done_callback(lambda _: watcher.send())
        waiter.get()


engine_loop = BackgroundLoop("celeriac-engine")
"""No user's code runs on it: see `guests`."""

_running: set[asyncio.Future[Any]] = set()


def spawn(work: Coroutine[Any, Any, T], context: contextvars.Context | None = None) -> asyncio.Task[T]:
    """Start a task that nobody awaits: keep it alive, and log its failure."""
    task = asyncio.get_running_loop().create_task(work, context=context)
    _running.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: asyncio.Future[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        log.error("A background task failed", exc_info=task.exception())
