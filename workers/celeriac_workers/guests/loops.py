"""Event loops for users' coroutines, apart from the one that heartbeats and turns run on.

All use one loop, so that they can share clients and pools. While a coroutine blocks that loop, calls
that have not begun go to a spare one.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from celeriac_workers.loops import BackgroundLoop, PerProcess, engine_loop, spawn, wait_for
from celeriac_workers.telemetry import log

T = TypeVar("T")
_TICK = 0.25
# Ticks are counted on the engine loop, so a pause of the whole process is not taken for a block.
_BLOCKED_AFTER, _STRANDED_AFTER = 4, 12


@dataclass(eq=False, slots=True)
class _Guest:
    name: str
    work: Callable[[], Coroutine[Any, Any, Any]]
    context: contextvars.Context
    on_stranded: Callable[[], object] | None


class _Loop(BackgroundLoop):
    def __init__(self) -> None:
        super().__init__("celeriac-tools")
        self.begun: dict[asyncio.Task[Any] | None, _Guest] = {}
        self.missed = 0

    def answer(self) -> None:
        self.missed = 0


class _Loops:
    def __init__(self) -> None:
        self._loops = [_Loop()]
        self._unbegun: dict[_Guest, None] = {}
        self._watching = False

    def start(self, guest: _Guest) -> None:
        self._unbegun[guest] = None
        self._post([guest])
        if not self._watching:
            self._watching = True
            engine_loop.soon(self._watch)

    def _post(self, guests: list[_Guest]) -> None:
        loop = next((loop for loop in self._loops if loop.missed < _BLOCKED_AFTER), None)
        if loop is None:
            self._loops.append(loop := _Loop())
        try:
            for guest in guests:
                loop.soon(self._begin, loop, guest)
        except RuntimeError as error:  # No thread could be started. The next tick tries again.
            log.warning("Async tools wait for a loop (%s).", error)

    def _begin(self, loop: _Loop, guest: _Guest) -> None:
        async def run() -> None:
            if self._unbegun.pop(guest, self) is not self:  # Otherwise another loop was first.
                loop.begun[task := asyncio.current_task()] = guest
                try:
                    await guest.work()
                finally:
                    del loop.begun[task]

        spawn(run(), guest.context.copy())

    def _watch(self) -> None:
        self._watching = False
        if not (self._unbegun or any(loop.begun or loop.missed for loop in self._loops)):
            return
        self._watching = True
        asyncio.get_running_loop().call_later(_TICK, self._watch)
        for loop in self._loops:
            if loop.is_started:
                loop.missed += 1
                self._check(loop)
        if any(loop.missed >= _BLOCKED_AFTER or not loop.is_started for loop in self._loops):
            self._post(list(self._unbegun))

    def _check(self, loop: _Loop) -> None:
        culprit = loop.begun.get(loop.running_task())
        if loop.missed == 1:
            loop.soon(loop.answer)
        elif loop.missed == _BLOCKED_AFTER:
            log.warning(
                "%s blocks the event loop of async tools, so others go to a spare loop. Await what it waits "
                "for, or make it a plain function.",
                f"The tool '{culprit.name}'" if culprit else "A task that a tool has started",
            )
        elif loop.missed == _STRANDED_AFTER:
            for guest in list(loop.begun.values()):
                if guest is not culprit and guest.on_stranded:
                    guest.on_stranded()


_loops = PerProcess(_Loops)


def start(
    name: str, work: Callable[[], Coroutine[Any, Any, Any]], on_stranded: Callable[[], object] | None = None
) -> None:
    """With context variables of its own. `on_stranded` is called, on the engine loop, if it has begun
    and another has then blocked its loop for seconds."""
    _loops.get().start(_Guest(name, work, contextvars.Context(), on_stranded))


def wait(
    name: str, work: Callable[[], Coroutine[Any, Any, T]], on_stranded: Callable[[], object] | None = None
) -> T:
    """From a thread, and with a copy of its context variables."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    async def run() -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task
        result.add_done_callback(lambda _: result.cancelled() and loop.call_soon_threadsafe(task.cancel))
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # The waiter has gone.
            try:
                result.set_result(await work())
            except BaseException as error:
                result.set_exception(error)

    _loops.get().start(_Guest(name, run, contextvars.copy_context(), on_stranded))
    return wait_for(result)
