"""What ties one Celeriac app to one Celery app: its tasks, its queues, and each process's connections."""

from collections.abc import Callable
from typing import Any

from celeriac_workers.celery.canvas import task_name
from celeriac_workers.celery.connections import Connections, Profile
from celeriac_workers.celery.default_app import DefaultCelery, direct_queue
from celeriac_workers.celery.handlers import Handlers
from celeriac_workers.celery.tasks import JobTask
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.schema import Kind
from celeriac_workers.loops import PerProcess, engine_loop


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
        self.profile = Profile()
        self._turn_queue = turn_queue
        self._connections = PerProcess(
            lambda: Connections(self.celery, self.attached, name, locate(), handlers, self.profile)
        )
        for kind in (Kind.TURN, Kind.CALL):
            base = type(
                "JobTask", (JobTask,), {"connections": staticmethod(self._connections.get), "kind": kind}
            )
            declare = self.celery.task(
                name=task_name(name, kind), base=base, bind=True, shared=False, autoretry_for=()
            )
            declare(JobTask.run)
        self.declare_queue(turn_queue)

    @property
    def connections(self) -> Connections:
        return self._connections.get()

    @property
    def turn_queue(self) -> str:
        return self.queue(self._turn_queue or ("" if self.attached else "turns"))

    @property
    def turn_queues(self) -> set[str]:
        return {self.turn_queue, *map(self.queue, self.handlers.agents_queues())}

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

    def prepare_worker(self, name: str | None, queues: list[str]) -> None:
        self.profile.name, self.profile.about = name, {"queues": queues, **self.handlers.describe(queues)}

    def disconnect(self) -> None:
        self.handlers.close()
        if connections := self._connections.peek():
            engine_loop.wait(connections.close())
            self._connections.reset()
