"""Threads for sync tools: made as needed, and woken one at a time.

Waking a thread per job makes them all fight for the GIL. Here a thread that takes a job wakes
the next only if more jobs wait, so quick jobs share one thread and slow ones fan out.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable

from celeriac_workers.loops import engine_loop, start_thread
from celeriac_workers.telemetry import log, log_once

_IDLE_SECONDS = 60


class Threads:
    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._sleepers: list[threading.Lock] = []
        self._lock = threading.Lock()
        self._one_is_coming = False

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs.append(job)
            self._call_one()

    def _call_one(self) -> None:
        if not self._one_is_coming:
            self._one_is_coming = True
            if self._sleepers:
                self._sleepers.pop().release()
                return
            try:
                start_thread(self._work, "celeriac-tool")
            except (RuntimeError, MemoryError) as error:
                log_once(f"No thread could be started ({error}). Calls wait for one to become free.")
                engine_loop.soon(self._try_again_soon)

    def _try_again_soon(self) -> None:
        def again() -> None:
            with self._lock:
                self._one_is_coming = False
                if self._jobs:
                    self._call_one()

        asyncio.get_running_loop().call_later(0.1, again)

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        was_called = True
        while True:
            with self._lock:
                if was_called:
                    self._one_is_coming = was_called = False
                job = self._jobs.popleft() if self._jobs else None
                if job is None:
                    self._sleepers.append(alarm)
                elif self._jobs:
                    self._call_one()
            if job:
                try:
                    contextvars.Context().run(job)
                except BaseException:
                    log.exception("A task failed outside Celery's tracer")
            elif not (was_called := self._sleep(alarm)):
                return

    def _sleep(self, alarm: threading.Lock) -> bool:
        if alarm.acquire(timeout=_IDLE_SECONDS):
            return True
        with self._lock:
            if alarm in self._sleepers:
                self._sleepers.remove(alarm)
                return False
        return alarm.acquire()
