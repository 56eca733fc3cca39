"""A tool may report progress for every row. Watchers get the first few, and then the newest now and then."""

import asyncio
import time
from collections.abc import Callable

from celeriac_workers.loops import engine_loop
from celeriac_workers.text import repair, shorten

_AT_ONCE = 20
_SHORTEST_GAP, _LONGEST_GAP = 0.1, 5.0


class Progress:
    """For any thread. `send` is called on the engine loop."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send, self._count, self._began = send, 0, time.monotonic()
        self._newest: str | None = None

    def report(self, message: str) -> None:
        self._count += 1
        if self._count <= _AT_ONCE:
            return engine_loop.soon(self._send, shorten(repair(message), 500))
        is_due, self._newest = self._newest is not None, message
        if not is_due:
            engine_loop.soon(self._flush_later)

    def finish(self) -> None:
        """So that the last message is ahead of the call's outcome."""
        if self._newest is not None:
            engine_loop.soon(self._flush)

    def _flush_later(self) -> None:
        gap = min(max((time.monotonic() - self._began) / 50, _SHORTEST_GAP), _LONGEST_GAP)
        asyncio.get_running_loop().call_later(gap, self._flush)

    def _flush(self) -> None:
        message, self._newest = self._newest, None
        if message is not None:
            self._send(shorten(repair(message), 500))
