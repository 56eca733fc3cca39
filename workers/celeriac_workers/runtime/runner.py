"""The heart of our pool: fetch, claim in batches, run through Celery's tracer, report."""

import base64
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from celery.app.trace import build_tracer
from celery.worker import state as worker_state

from celeriac_workers.engine import jobs
from celeriac_workers.engine.jobs import Claim
from celeriac_workers.loops import engine_loop, spawn
from celeriac_workers.runtime import canvas
from celeriac_workers.runtime.brokers import RedisBroker
from celeriac_workers.runtime.lanes import Lane
from celeriac_workers.runtime.service import Service
from celeriac_workers.runtime.task_events import TaskEvents
from celeriac_workers.runtime.tasks import Attempt
from celeriac_workers.runtime.threads import Threads
from celeriac_workers.telemetry import log

DEFAULT_SLOTS = 100
TURN_SLOTS = 1000

OtherTask = Callable[[str, dict[str, Any], Callable[[], None]], None]
"""Takes a message that is not a job, with its queue, and calls back once it needs no slot."""


class Runner:
    """Lives on the engine loop."""

    def __init__(
        self, service: Service, queues: Callable[[], list[str]], slots: int, other: OtherTask
    ) -> None:
        self.service, self.threads, self._other = service, Threads(), other
        self.hostname = service.join().worker
        self.events = TaskEvents(service.celery, service.node.store, self.hostname)
        tasks = [service.celery.tasks[name(service.name)] for name in (canvas.turn_task, canvas.call_task)]
        self._tracers = {
            t.name: build_tracer(t.name, t, hostname=self.hostname, app=service.celery) for t in tasks
        }
        self._ended: deque[_Running] = deque()
        self._collecting = False
        location, turns = service.node.store.location, service.turn_queue
        self.tool_lane = Lane(location, lambda: [q for q in queues() if q != turns], slots, self._take)
        self.lanes = [
            self.tool_lane,
            Lane(location, lambda: [q for q in queues() if q == turns], TURN_SLOTS, self._take),
        ]
        if isinstance(broker := service.node.broker, RedisBroker):
            broker.offer = lambda queue, message: any(lane.offer(queue, message) for lane in self.lanes)

    def close(self) -> None:
        for lane in self.lanes:
            lane.close()

    async def drain(self) -> None:
        self.close()
        for lane in self.lanes:
            await lane.drained()
        self.events.flush()
        await self.service.node.store.call(
            "depth", {"queue": self.service.turn_queue}, patient=True
        )  # Held outcomes go first.

    def put_back(self, queue: str, message: dict[str, Any]) -> None:
        self.service.node.store.call(
            "push", {"queue": queue, "back": True}, msgspec.json.encode(message), patient=True
        )

    def _take(self, lane: Lane, queue: str, raw: bytes) -> None:
        try:
            message = msgspec.json.decode(raw)
            if message["headers"].get("task") not in self._tracers:
                return self._other(queue, message, partial(engine_loop.soon, lane.free))
            body = message["body"]
            encoded = message["properties"].get("body_encoding") == "base64"
            _, kwargs, embedded = msgspec.json.decode(base64.b64decode(body) if encoded else body)
            request = message["headers"] | embedded
        except Exception as error:
            log.error("Dropped a message on %s that is not a Celery task: %r", queue, error)
            return lane.free()
        request.update(
            hostname=self.hostname, headers={}, delivery_info=message["properties"].get("delivery_info")
        )
        spawn(self._start(lane, request, kwargs))

    async def _start(self, lane: Lane, request: dict[str, Any], kwargs: dict[str, str]) -> None:
        claim = None
        try:
            claim = await self.service.claim(kwargs["job"], kwargs["name"], request["id"])
        finally:
            if claim is None:
                lane.free()
        if claim is None:
            return
        running = _Running(self, lane, claim, request, kwargs)
        worker_state.task_accepted(running)
        shown = {"name": running.name, "args": request["argsrepr"], "kwargs": request["kwargsrepr"]}
        self.events.add("task-received", running.id, root_id=request["root_id"], retries=0, **shown)
        self.events.add("task-started", running.id)
        assert running.handler
        if running.handler.loop is engine_loop:
            await self._run_coroutine(running)
        elif running.handler.loop:
            running.handler.loop.soon(spawn, self._run_coroutine(running))
        else:
            # A thread cannot be stopped, so one that is no longer wanted gives up its slot.
            claim.on_stop(running.free_slot)
            self.threads.submit(partial(self._trace, running))

    async def _run_coroutine(self, running: "_Running") -> None:
        running.verdict = await running.execute_async()
        self._trace(running)

    def _trace(self, running: "_Running") -> None:
        try:
            self._tracers[running.type](running.id, (), running.kwargs, running.request)
        finally:
            self._ended.append(running)
            if not self._collecting:
                self._collecting = True
                engine_loop.soon(self._collect)

    def _collect(self) -> None:
        self._collecting = False
        while self._ended:
            running = self._ended.popleft()
            verdict = running.reported or jobs.LOST
            worker_state.task_ready(running)
            if verdict.is_failure:
                self.events.add(
                    "task-failed", running.id, exception=f"CallFailed({verdict.label!r})", traceback=""
                )
            elif running.claim.stopped and not jobs.is_body(running.claim.job):
                self.events.add("task-revoked", running.id, terminated=True, signum=None, expired=False)
            else:
                self.events.add(
                    "task-succeeded",
                    running.id,
                    result=verdict.label,
                    runtime=time.time() - running.time_start,
                )
            # The slot is free at once: the verdict is ahead of any new claim on the way to Redis.
            running.holder.settle(running.claim, verdict)
            running.free_slot()


class _Running(Attempt):
    """Also stands in for Celery's `Request`, so that `inspect active` and Flower list it."""

    acknowledged = True

    def __init__(
        self, runner: Runner, lane: Lane, claim: Claim, request: dict[str, Any], kwargs: dict[str, str]
    ) -> None:
        super().__init__(runner.service, claim)
        self.holder = runner.service.join()
        self.id, self.type, self.name = request["id"], request["task"], request["shadow"]
        self.request, self.kwargs = request | {"attempt": self}, kwargs
        self.time_start = time.time()
        self.reported: jobs.Verdict | None = None
        self._lane: Lane | None = lane

    @property
    def task(self) -> Any:
        return self.service.celery.tasks[self.type]

    def report(self) -> None:
        self.reported = self.verdict

    def free_slot(self) -> None:
        if self._lane:
            self._lane.free()
        self._lane = None

    def terminate(self, pool: Any, signal: Any = None) -> None:
        engine_loop.soon(self.claim.stop)

    def info(self, safe: bool = False) -> dict[str, Any]:
        shown = {"args": self.request["argsrepr"], "kwargs": self.request["kwargsrepr"]}
        known = {key: self.request[key] for key in ("id", "hostname", "delivery_info")}
        return {
            "name": self.name,
            "type": self.type,
            "time_start": self.time_start,
            "acknowledged": True,
            "worker_pid": None,
            **known,
            **shown,
        }
