"""This process's place in the fleet: its connections to Redis and, in a worker, its claims."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from celeriac_workers.celery.brokers import AttachedBroker, RedisBroker
from celeriac_workers.engine.channels import Channels
from celeriac_workers.engine.claimant import Claimant
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.rescuer import rescue_forever
from celeriac_workers.engine.script import Script
from celeriac_workers.errors import CeleriacError
from celeriac_workers.loops import BackgroundLoop, spawn


class Handler(NamedTuple):
    """Code for a job. `run` takes a claim and gives a verdict: on `loop`, or in a thread if None."""

    run: Callable[..., Any]
    loop: BackgroundLoop | None


class Connections:
    """Made anywhere; its methods run on the engine loop."""

    def __init__(self, celery: Any, name: str, location: Location, script: Script, attached: bool) -> None:
        prefix = f"celeriac:{name}:"
        self.client = OpClient(location, prefix, script, lambda nudges: self.broker.publish(nudges))
        self.channels = Channels(location, prefix)
        self.broker: AttachedBroker | RedisBroker
        self.broker = AttachedBroker(celery, name) if attached else RedisBroker(celery, name, self.client)
        self.claimant: Claimant | None = None
        self._rescuer: asyncio.Task[None] | None = None

    def join(self, worker: str | None, about: dict[str, Any], upkeep: dict[str, Any]) -> Claimant:
        """Start the heartbeat and the rescuer, unless they run already."""

        async def is_empty(queue: str) -> bool:
            return await self.broker.depth(queue) == 0

        if self.claimant is None:
            self.claimant = Claimant(self.client, self.channels, worker)
            self.claimant.about |= about
            self._rescuer = spawn(rescue_forever(self.client, is_empty, upkeep))
        return self.claimant

    async def close(self) -> None:
        if self.claimant and self._rescuer:
            self._rescuer.cancel()
            await self.claimant.close()
            with contextlib.suppress(CeleriacError):
                await self.claimant.retire()
                await self.broker.flush()
        await self.channels.close()
        await self.client.close()
