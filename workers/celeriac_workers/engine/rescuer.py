"""Each worker stands for rescuer, and `rescue.lua` elects one. The others only ask whether it lives."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from celeriac_workers.engine import ops
from celeriac_workers.engine.channels import Channels
from celeriac_workers.engine.client import OpClient
from celeriac_workers.errors import OpFailed
from celeriac_workers.telemetry import log, log_once

_WATCHFUL = 0.4


class Rescuer:
    def __init__(self, client: OpClient, channels: Channels, depth: Callable[[str], Awaitable[int]]) -> None:
        self._client, self._channels, self._depth = client, channels, depth
        self._elected, self._next_look = False, 0.0
        self._called = asyncio.Event()

    async def run(self, claimant: str, upkeep: dict[str, Any]) -> None:
        checking: asyncio.Future[None] | None = None
        with self._channels.listening("upkeep", self._on_call):
            while True:
                self._next_look = float("inf")  # A call can overtake the answer.
                try:
                    found = await self._client.call(ops.survey(claimant=claimant, upkeep=upkeep))
                except OpFailed as error:
                    log_once(str(error))
                    found = ops.Survey(_WATCHFUL)
                # A broker that does not answer must not hold up timers.
                if found.overdue and (checking is None or checking.done()):
                    checking = asyncio.ensure_future(self._resend_from(found.overdue))
                self._elected = found.elected
                self._look_in(max(found.wait, 0.001))
                await self._rest()

    def _on_call(self, milliseconds: bytes | None) -> None:
        self._look_in(float(milliseconds or 0) / 1000 if self._elected else _WATCHFUL)

    def _look_in(self, seconds: float) -> None:
        self._next_look = min(self._next_look, asyncio.get_running_loop().time() + seconds)
        self._called.set()

    async def _rest(self) -> None:
        with contextlib.suppress(TimeoutError):
            while True:
                self._called.clear()
                async with asyncio.timeout_at(self._next_look):
                    await self._called.wait()

    async def _resend_from(self, queues: list[str]) -> None:
        for queue in queues:
            try:
                if not await self._depth(queue):
                    self._client.send(ops.resend(queue=queue))
            except Exception as error:
                log.debug("Could not read the depth of queue %s: %r", queue, error)
