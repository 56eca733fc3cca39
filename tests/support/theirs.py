"""A Celery app that was there first, with tasks that become tools."""

import asyncio
import os
import time

from celery import Celery, shared_task, signals
from celery.exceptions import SoftTimeLimitExceeded

from celeriac import Celeriac
from support.shop import note, task


@shared_task
def shared(n: int) -> int:
    return n + 1


def make(broker, backend, url):
    celery = Celery("theirs", broker=broker, backend=backend, set_as_current=False)
    celery.conf.update(
        task_default_queue="work",
        task_routes={"routed": {"queue": "special"}},
        task_time_limit=4,
        task_soft_time_limit=3,
    )

    @celery.task(name="routed", bind=True, shared=False)
    def routed(self) -> str:
        return self.request.delivery_info["routing_key"]

    @celery.task(
        name="autoretried",
        bind=True,
        autoretry_for=(OSError,),
        max_retries=2,
        default_retry_delay=0.1,
        shared=False,
    )
    def autoretried(self, succeed_on: int) -> int:
        note(f"autoretried {succeed_on}")
        if self.request.retries < succeed_on:
            raise OSError("not yet")
        return self.request.retries

    @celery.task(name="retried", bind=True, shared=False)
    def retried(self, step: int = 0) -> int:
        if step < 2:
            raise self.retry(kwargs={"step": step + 1}, countdown=0.1)
        return step

    @celery.task(name="limited", time_limit=0.5, shared=False)
    def limited() -> None:
        time.sleep(3)

    @celery.task(name="process", shared=False)
    def process() -> int:
        return os.getpid()

    @celery.task(name="tidy", soft_time_limit=0.2, shared=False)
    def tidy() -> str:
        try:
            while True:
                time.sleep(0.01)
        except SoftTimeLimitExceeded:
            return "tidied up"

    @celery.task(name="keep", shared=False)
    def keep(value):
        note(f"kept {value}")
        return value

    @celery.task(name="alarm", shared=False)
    def alarm(request, error, traceback):
        note(f"alarm {type(error).__name__} {request.id}")

    async def noted() -> None:
        note("running")

    async def nap() -> str:
        await asyncio.sleep(0.01)
        return "rested"

    before = dict(celery.conf)
    app = Celeriac("theirs", url, celery)
    app.tool(task, name="write")
    app.tool(task, name="gated", approval=True)
    app.agent("asker", tools=["gated"])
    app.agent("counter", output=list[int])
    agent = app.agent(
        "agent", tools=[shared, routed, autoretried, retried, limited, nap, process, noted, tidy, "write"]
    )
    assert dict(celery.conf) == before
    return celery, app, agent


if os.environ.get("NOTE_SIGNALS"):
    signals.task_prerun.connect(lambda task, **_: note(f"before {task.name}"), weak=False)
    signals.task_postrun.connect(lambda task, **_: note(f"after {task.name}"), weak=False)
celery, app, _ = make(os.environ.get("BROKER"), os.environ.get("BACKEND"), None)
