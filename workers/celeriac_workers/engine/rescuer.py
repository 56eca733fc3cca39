"""Every worker runs the rescuer; `rescue.lua` sees to it that they do not repeat each other."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from celeriac_workers.engine.client import OpClient
from celeriac_workers.telemetry import log

_TICK = 0.15


async def rescue_forever(
    client: OpClient, queue_is_empty: Callable[[str], Awaitable[bool]], upkeep: dict[str, Any]
) -> None:
    checking: asyncio.Future[None] | None = None

    async def resend_from(queues: list[str]) -> None:
        for queue in queues:
            try:
                if await queue_is_empty(queue):
                    await client.call("resend", {"queue": queue}, patient=True)
            except Exception as error:
                log.debug("Could not read the depth of queue %s: %r", queue, error)

    while True:
        pause = _TICK
        try:
            found = (await client.call("rescue", upkeep, patient=True)).value
            # A broker that does not answer must not hold up timers.
            if "overdue" in found and (checking is None or checking.done()):
                checking = asyncio.ensure_future(resend_from(found["overdue"]))
            pause = min(max(found.get("next_timer", _TICK), 0.001), _TICK)
        except Exception:
            log.exception("The rescuer failed, and will try again")
        await asyncio.sleep(pause)
