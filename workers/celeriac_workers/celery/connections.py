"""One process's connections for one app: to Redis, to the broker and, in a worker, to the fleet."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from celeriac_workers.celery.backend import RoundBackend
from celeriac_workers.celery.brokers import AttachedBroker, RedisBroker
from celeriac_workers.celery.canvas import Canvas
from celeriac_workers.celery.handlers import Handlers
from celeriac_workers.engine.channels import Channels
from celeriac_workers.engine.claims import Claim, Claimant
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.queues import RedisQueues
from celeriac_workers.engine.replicas import Replicas
from celeriac_workers.engine.rescuer import Rescuer
from celeriac_workers.engine.verdicts import Verdict
from celeriac_workers.errors import CeleriacError
from celeriac_workers.loops import spawn


@dataclass
class Profile:
    """What a worker says of itself. It is filled in before any child is forked."""

    name: str | None = None
    about: dict[str, Any] = field(default_factory=dict)
    is_child: bool = False
    """Of a prefork pool. Its parent stands for rescuer."""


class Connections:
    """Made anywhere; its methods run on the engine loop."""

    def __init__(
        self, celery: Any, attached: bool, name: str, location: Location, handlers: Handlers, profile: Profile
    ) -> None:
        self.handlers, self._profile = handlers, profile
        self.client = OpClient(location, name, handlers.script, lambda due: self.broker.publish(due))
        self.channels = Channels(location, self.client.prefix)
        self.queues, self.replicas = RedisQueues(self.client), Replicas(self.client)
        self.canvas = Canvas(name, RoundBackend(celery, serializer="json"))
        self.broker = (
            AttachedBroker(celery, self.canvas, self.queues)
            if attached
            else RedisBroker(celery, name, self.canvas, self.queues)
        )
        self._joining: asyncio.Task[Claimant] | None = None
        self._rescuer: asyncio.Task[None] | None = None

    def join(self) -> "asyncio.Task[Claimant]":
        """Start the heartbeat and the rescuer, unless they run already."""
        self._joining = self._joining or spawn(self._join())
        return self._joining

    def settle(
        self, claim: Claim[Any], verdict: Verdict, body: Any, then: Callable[[], object] | None = None
    ) -> None:
        """If this outcome completes its round, `body` is sent."""
        if body:
            self.canvas.carry(body)
        claim.claimant.settle(claim, verdict, then)

    async def close(self) -> None:
        if self._rescuer:
            self._rescuer.cancel()
        if self._joining and self._joining.done() and not self._joining.cancelled():
            with contextlib.suppress(CeleriacError):
                await self._joining.result().close()
                await self.broker.flush()
        elif self._joining:
            self._joining.cancel()
        await self.channels.close()
        await self.replicas.close()
        await self.client.close()

    async def _join(self) -> Claimant:
        await self.handlers.wait_until_usable()
        profile, grant_types = self._profile, self.handlers.grant_types
        claimant = Claimant(
            self.client, self.channels, self.replicas, profile.name, profile.about, grant_types
        )
        if not profile.is_child:
            rescuer = Rescuer(self.client, self.channels, self.broker.depth)
            self._rescuer = spawn(rescuer.run(claimant.id, self.handlers.upkeep()))
        return claimant
