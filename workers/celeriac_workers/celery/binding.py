"""One app's jobs on one Celery app: the tasks, the queues, and the link to Redis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celeriac_workers.celery import canvas, lifecycle
from celeriac_workers.celery.connections import Connections, Handler
from celeriac_workers.celery.default_app import DefaultCelery, direct_queue
from celeriac_workers.celery.tasks import JobTask
from celeriac_workers.engine.claimant import Claimant
from celeriac_workers.engine.jobs import Claim, Verdict, is_body
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.script import Script
from celeriac_workers.loops import PerProcess, engine_loop


@dataclass(frozen=True)
class Handlers:
    """All that the runtime knows of the layer above it."""

    script: Script
    turn_handler: Callable[[str], Handler | None]
    call_handler: Callable[[str], Handler | None]
    describe: Callable[[list[str]], dict[str, Any]]
    """Given a starting worker's queues, gets ready, and says what operators should know of it."""
    upkeep: dict[str, Any]


class Binding:
    def __init__(
        self,
        name: str,
        locate: Callable[[], Location],
        handlers: Handlers,
        celery: Any = None,
        turn_queue: str | None = None,
    ) -> None:
        self.name, self.handlers, self.locate = name, handlers, locate
        self.attached = celery is not None
        self.celery = celery if self.attached else DefaultCelery(name, locate)
        self._turn_queue = turn_queue
        self._connections = PerProcess(
            lambda: Connections(self.celery, name, locate(), handlers.script, self.attached)
        )
        self.worker_name: str | None = None
        self.about: dict[str, Any] = {}
        base = type("JobTask", (JobTask,), {"binding": self})
        for task in (canvas.turn_task(name), canvas.call_task(name)):
            self.celery.task(name=task, base=base, bind=True, shared=False, autoretry_for=())(JobTask.run)
        self.declare_queue(turn_queue)
        lifecycle.watch(self)

    @property
    def connections(self) -> Connections:
        return self._connections.get()

    @property
    def turn_queue(self) -> str:
        return self.queue(self._turn_queue or ("" if self.attached else "turns"))

    def queue(self, named: str) -> str:
        """The broker's name for a queue that the user named; for the default one if empty."""
        if self.attached:
            return named or str(self.celery.conf.task_default_queue)
        return f"{self.name}.{named or 'tools'}"

    def declare_queue(self, named: str | None) -> None:
        """So that a worker started without -Q serves it. An attached app's queues stay its own."""
        if named and not self.attached:
            queue = direct_queue(self.queue(named))
            if queue.name not in [known.name for known in self.celery.conf.task_queues]:
                self.celery.conf.task_queues.append(queue)
                self.celery.amqp.queues.select_add(queue)

    def handler(self, job: str, name: str) -> Handler | None:
        return self.handlers.turn_handler(name) if is_body(job) else self.handlers.call_handler(name)

    def join(self) -> Claimant:
        return self.connections.join(self.worker_name, self.about, self.handlers.upkeep)

    async def claim(self, job: str, name: str, task_id: str) -> Claim | None:
        claimant = self.join()
        if self.handler(job, name):
            return await claimant.claim(job, task_id)
        await self.connections.client.call("decline", {"job": job}, patient=True)
        return None

    async def settle(self, claim: Claim, verdict: Verdict) -> None:
        if answer := self.join().settle(claim, verdict):
            await answer

    def disconnect(self) -> None:
        if connections := self._connections.peek():
            engine_loop.wait(connections.close())
            self._connections.reset()
