"""Raising an exception in a thread after a time. It arrives once the thread runs Python again."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Iterator

from celeriac_workers.loops import engine_loop


@contextlib.contextmanager
def after(seconds: float, error: type[BaseException]) -> Iterator[None]:
    thread, lock, inside = ctypes.c_ulong(threading.get_ident()), threading.Lock(), True
    timers: list[asyncio.TimerHandle] = []

    def interrupt() -> None:
        with lock:
            if inside:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))

    engine_loop.soon(lambda: timers.append(asyncio.get_running_loop().call_later(seconds, interrupt)))
    try:
        yield
    finally:
        with lock:
            inside = False
        engine_loop.soon(lambda: timers.pop().cancel())
