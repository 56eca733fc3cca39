"""Flower's own pages know only what workers and the broker tell them. These add what Redis knows."""

import ast
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from flower.api import tasks as api
from flower.views import broker, tasks

from celeriac.errors import CeleriacError
from celeriac.store.schema import JobDoc
from celeriac_workers.celery.canvas import job_of
from celeriac_workers.engine.schema import task_id
from celeriac_workers.loops import engine_loop

_UNFINISHED = ("RECEIVED", "STARTED", "RETRY")
_QUIET_FOR = 0.5  # Seconds. Until then its own event may be on the way.


def run_of(task: Any) -> str | None:
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if (task.kwargs or "").startswith("{'run': "):
            return str(ast.literal_eval(task.kwargs)["run"])
    return None


def _events(task: Any, job: JobDoc) -> Iterator[dict[str, Any]]:
    """What no worker will say of this task: a call can be denied, completed or lost with none at hand."""
    if task.uuid != task_id(job.id, job.sends - job.same_task) or job.failure in ("cancelled", "denied"):
        yield {"type": "task-revoked", "result": job.failure or "sent again"}
    elif job.failure:
        yield {"type": "task-failed", "exception": f"CallFailed({job.failure!r})", "traceback": ""}
    elif job.state == "done":
        runtime = ((job.ended or 0) - (job.started or 0)) / 1000
        yield {"type": "task-succeeded", "result": f"{job.size} bytes", "runtime": runtime, "exception": None}


class _WithTheTruth:
    application: Any
    settings: Any
    current_user: Any

    async def prepare(self) -> None:
        super().prepare()  # type: ignore[misc]
        if not self.current_user:
            return
        state, before = self.application.events.state, time.time() - _QUIET_FOR
        unfinished = [
            task
            for task in list(state.tasks.values())
            if task.state in _UNFINISHED and task.worker and task.timestamp < before and run_of(task)
        ]
        with contextlib.suppress(CeleriacError):
            wanted = [job_of(task.uuid) for task in unfinished]
            jobs = await engine_loop.wait_async(self.settings["celeriac"].store.calls.jobs(wanted))
            for task, job in zip(unfinished, map(jobs.get, wanted), strict=True):
                for event in _events(task, job) if job and task.state in _UNFINISHED else ():
                    now = time.time()
                    about = {"uuid": task.uuid, "hostname": task.worker.hostname, "clock": task.clock + 1}
                    heartbeats = list(task.worker.heartbeats)  # The event is no sign of life.
                    state.event(event | about | {"timestamp": now, "local_received": now})
                    task.worker.heartbeats[:] = heartbeats


class Broker(broker.BrokerView):
    """A large round's calls wait in Redis, and reach the broker a few at a time."""

    def get_broker(self) -> Any:
        return _WithBacklog(super().get_broker, self.settings["celeriac"])


class QueueLengths(api.GetQueueLengths):
    def get_broker(self) -> Any:
        return _WithBacklog(super().get_broker, self.settings["celeriac"])


class _WithBacklog:
    """Flower's own client can neither follow a cluster nor use a credential provider, so it reads only an
    attached app's broker."""

    def __init__(self, get_broker: Callable[[], Any], app: Any) -> None:
        self._broker, self._store = get_broker() if app.binding.attached else None, app.store

    async def queues(self, names: list[str]) -> list[dict[str, Any]]:
        names = sorted({*names, *await engine_loop.wait_async(self._store.fleet.queues())})
        queues: list[dict[str, Any]] = [{"name": name} for name in names]
        if self._broker:
            queues = await self._broker.queues(names)
        for queue in queues:
            unseen = await engine_loop.wait_async(self._in_our_redis(queue["name"]))
            queue["messages"] = (queue.get("messages") or 0) + unseen
            queue["messages_ready"] = queue["messages"] - (queue.get("messages_unacknowledged") or 0)
        return queues

    async def _in_our_redis(self, name: str) -> int:
        lists = self._store.connections.queues
        sent = await (lists.shortcut_depth(name, alone=False) if self._broker else lists.depth(name))
        return int(sent + (await self._store.fleet.load_on(name)).unsent)


REPLACEMENTS = {broker.BrokerView: Broker, api.GetQueueLengths: QueueLengths} | {
    page: type(page.__name__, (_WithTheTruth, page), {})
    for page in (tasks.TaskView, tasks.TasksDataTable, api.ListTasks, api.TaskInfo)
}
