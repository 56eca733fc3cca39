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

from celeriac_workers.celery import canvas
from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.brokers import RedisBroker
from celeriac_workers.celery.pool.fetcher import Fetcher
from celeriac_workers.celery.pool.task_events import TaskEvents
from celeriac_workers.celery.pool.threads import Threads
from celeriac_workers.celery.tasks import Attempt
from celeriac_workers.engine import jobs
from celeriac_workers.engine.jobs import Claim
from celeriac_workers.loops import engine_loop, spawn
from celeriac_workers.telemetry import log

DEFAULT_SLOTS = 100
TURN_SLOTS = 1000

OtherTask = Callable[[str, dict[str, Any], Callable[[], None]], None]
"""Takes a message that is not a job, with its queue, and calls back once it needs no slot."""


class Dispatcher:
    """Lives on the engine loop."""

    def __init__(
        self, binding: Binding, queues: Callable[[], list[str]], slots: int, other: OtherTask
    ) -> None:
        self.binding, self.threads, self._other = binding, Threads(), other
        self.hostname = binding.join().worker
        self.events = TaskEvents(binding.celery, binding.connections.client, self.hostname)
        tasks = [binding.celery.tasks[name(binding.name)] for name in (canvas.turn_task, canvas.call_task)]
        self._tracers = {
            t.name: build_tracer(t.name, t, hostname=self.hostname, app=binding.celery) for t in tasks
        }
        self._ended: deque[_Running] = deque()
        self._collecting = False
        location, turns = binding.connections.client.location, binding.turn_queue
        self.tool_fetcher = Fetcher(location, lambda: [q for q in queues() if q != turns], slots, self._take)
        self.fetchers = [
            self.tool_fetcher,
            Fetcher(location, lambda: [q for q in queues() if q == turns], TURN_SLOTS, self._take),
        ]
        if isinstance(broker := binding.connections.broker, RedisBroker):
            broker.offer = lambda queue, message: any(
                fetcher.offer(queue, message) for fetcher in self.fetchers
            )

    def close(self) -> None:
        for fetcher in self.fetchers:
            fetcher.close()

    async def drain(self) -> None:
        self.close()
        for fetcher in self.fetchers:
            await fetcher.drained()
        self.events.flush()
        await self.binding.connections.client.call(
            "depth", {"queue": self.binding.turn_queue}, patient=True
        )  # Held outcomes go first.

    def put_back(self, queue: str, message: dict[str, Any]) -> None:
        self.binding.connections.client.call(
            "push", {"queue": queue, "back": True}, msgspec.json.encode(message), patient=True
        )

    def _take(self, fetcher: Fetcher, queue: str, raw: bytes) -> None:
        try:
            message = msgspec.json.decode(raw)
            if message["headers"].get("task") not in self._tracers:
                return self._other(queue, message, partial(engine_loop.soon, fetcher.free))
            body = message["body"]
            encoded = message["properties"].get("body_encoding") == "base64"
            _, kwargs, embedded = msgspec.json.decode(base64.b64decode(body) if encoded else body)
            request = message["headers"] | embedded
        except Exception as error:
            log.error("Dropped a message on %s that is not a Celery task: %r", queue, error)
            return fetcher.free()
        request.update(
            hostname=self.hostname, headers={}, delivery_info=message["properties"].get("delivery_info")
        )
        spawn(self._start(fetcher, request, kwargs))

    async def _start(self, fetcher: Fetcher, request: dict[str, Any], kwargs: dict[str, str]) -> None:
        claim = None
        try:
            claim = await self.binding.claim(kwargs["job"], kwargs["name"], request["id"])
        finally:
            if claim is None:
                fetcher.free()
        if claim is None:
            return
        running = _Running(self, fetcher, claim, request, kwargs)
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
            running.claimant.settle(running.claim, verdict)
            running.free_slot()


class _Running(Attempt):
    """Also stands in for Celery's `Request`, so that `inspect active` and Flower list it."""

    acknowledged = True

    def __init__(
        self,
        dispatcher: Dispatcher,
        fetcher: Fetcher,
        claim: Claim,
        request: dict[str, Any],
        kwargs: dict[str, str],
    ) -> None:
        super().__init__(dispatcher.binding, claim)
        self.claimant = dispatcher.binding.join()
        self.id, self.type, self.name = request["id"], request["task"], request["shadow"]
        self.request, self.kwargs = request | {"attempt": self}, kwargs
        self.time_start = time.time()
        self.reported: jobs.Verdict | None = None
        self._fetcher: Fetcher | None = fetcher

    @property
    def task(self) -> Any:
        return self.binding.celery.tasks[self.type]

    def report(self) -> None:
        self.reported = self.verdict

    def free_slot(self) -> None:
        if self._fetcher:
            self._fetcher.free()
        self._fetcher = None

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
