"""This process's place in the fleet: its connections to Redis and, in a worker, its claims."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from celeriac_workers.engine.channels import Channels
from celeriac_workers.engine.holder import Holder
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.rescuer import rescue_forever
from celeriac_workers.engine.script import Script
from celeriac_workers.engine.store import Store
from celeriac_workers.errors import CeleriacError
from celeriac_workers.loops import BackgroundLoop, spawn
from celeriac_workers.runtime.brokers import AttachedBroker, RedisBroker


class Handler(NamedTuple):
    """Code for a job. `run` takes a claim and gives a verdict: on `loop`, or in a thread if None."""

    run: Callable[..., Any]
    loop: BackgroundLoop | None


class Node:
    """Made anywhere; its methods run on the engine loop."""

    def __init__(self, celery: Any, name: str, location: Location, script: Script, attached: bool) -> None:
        prefix = f"celeriac:{name}:"
        self.store = Store(location, prefix, script, lambda nudges: self.broker.publish(nudges))
        self.channels = Channels(location, prefix)
        self.broker: AttachedBroker | RedisBroker
        self.broker = AttachedBroker(celery, name) if attached else RedisBroker(celery, name, self.store)
        self.holder: Holder | None = None
        self._rescuer: asyncio.Task[None] | None = None

    def join(self, worker: str | None, about: dict[str, Any], upkeep: dict[str, Any]) -> Holder:
        """Start the heartbeat and the rescuer, unless they run already."""

        async def is_empty(queue: str) -> bool:
            return await self.broker.depth(queue) == 0

        if self.holder is None:
            self.holder = Holder(self.store, self.channels, worker)
            self.holder.about |= about
            self._rescuer = spawn(rescue_forever(self.store, is_empty, upkeep))
        return self.holder

    async def close(self) -> None:
        if self.holder and self._rescuer:
            self._rescuer.cancel()
            await self.holder.close()
            with contextlib.suppress(CeleriacError):
                await self.holder.retire()
                await self.broker.flush()
        await self.channels.close()
        await self.store.close()
