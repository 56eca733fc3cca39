"""Every worker runs the rescuer; `rescue.lua` sees to it that they do not repeat each other."""

import asyncio
from collections.abc import Awaitable, Callable

from celeriac_workers.engine import ops
from celeriac_workers.engine.client import OpClient
from celeriac_workers.errors import OpFailed
from celeriac_workers.telemetry import log, log_once

_TICK = 0.15


async def rescue_forever(
    client: OpClient, depth: Callable[[str], Awaitable[int]], retention: float | None
) -> None:
    checking: asyncio.Future[None] | None = None

    async def resend_from(queues: list[str]) -> None:
        for queue in queues:
            try:
                if not await depth(queue):
                    client.send(ops.resend(queue=queue))
            except Exception as error:
                log.debug("Could not read the depth of queue %s: %r", queue, error)

    while True:
        try:
            found = await client.call(ops.survey(retention=retention))
        except OpFailed as error:
            log_once(str(error))
            found = ops.Survey()
        # A broker that does not answer must not hold up timers.
        if found.overdue and (checking is None or checking.done()):
            checking = asyncio.ensure_future(resend_from(found.overdue))
        await asyncio.sleep(min(max(_TICK if found.next_timer is None else found.next_timer, 0.001), _TICK))
