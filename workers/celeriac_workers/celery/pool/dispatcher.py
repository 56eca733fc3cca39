"""The heart of our pool: take fetched messages, claim their jobs, and run them through Celery's tracer."""

import base64
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from celery.app.trace import build_tracer
from celery.worker import state as worker_state

from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.brokers import RedisBroker
from celeriac_workers.celery.canvas import task_name
from celeriac_workers.celery.connections import Connections
from celeriac_workers.celery.handlers import Handler
from celeriac_workers.celery.pool.fetcher import Fetcher
from celeriac_workers.celery.pool.task_events import TaskEvents
from celeriac_workers.celery.pool.threads import Threads
from celeriac_workers.celery.tasks import Attempt
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Kind
from celeriac_workers.engine.verdicts import Failed, Lost, Verdict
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
        self.threads, self._other = Threads(), other
        self._connections = connections = binding.connections
        self._joined = connections.join()
        self._hostname = binding.profile.name or socket.gethostname()
        location, turns = connections.client.location, binding.turn_queue
        self._events = TaskEvents(binding.celery, connections.queues, location.db, self._hostname)
        self._tasks = {
            name: binding.celery.tasks[name] for name in (task_name(binding.name, kind) for kind in Kind)
        }
        self._tracers = {
            name: build_tracer(name, task, hostname=self._hostname, app=binding.celery)
            for name, task in self._tasks.items()
        }
        self._ended: deque[_Running] = deque()
        self._collecting = False
        self.tool_fetcher = Fetcher(
            location, lambda: [q for q in queues() if q != turns], slots, self._take, self._joined
        )
        self.fetchers = [
            self.tool_fetcher,
            Fetcher(
                location, lambda: [q for q in queues() if q == turns], TURN_SLOTS, self._take, self._joined
            ),
        ]
        if isinstance(broker := connections.broker, RedisBroker):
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
        self._events.flush()
        if self._joined.done():
            await self._joined.result().settled()

    def put_back(self, queue: str, message: dict[str, Any]) -> None:
        self._connections.queues.push(queue, [msgspec.json.encode(message)], to_front=True)

    def _take(self, fetcher: Fetcher, queue: str, raw: bytes) -> None:
        try:
            message = msgspec.json.decode(raw)
            request = message["headers"]
            if (task := self._tasks.get(request.get("task"))) is None:
                return self._other(queue, message, partial(engine_loop.soon, fetcher.free))
            body = message["body"]
            encoded = message["properties"].get("body_encoding") == "base64"
            _, kwargs, embedded = msgspec.json.decode(base64.b64decode(body) if encoded else body)
            job, task_id, handler = (
                kwargs["job"],
                request["id"],
                self._connections.handlers.find(task.kind, kwargs["name"]),
            )
        except Exception as error:
            log.error("Dropped a message on %s that is not a Celery task: %r", queue, error)
            return fetcher.free()
        if handler is None:
            self._joined.result().decline(job)
            return fetcher.free()
        request.update(
            embedded,
            hostname=self._hostname,
            headers={},
            delivery_info=message["properties"].get("delivery_info"),
        )
        start = partial(self._start, fetcher, handler, request, kwargs)
        self._joined.result().claim(job, task_id, start, handler.claim_op)

    def _start(
        self,
        fetcher: Fetcher,
        handler: Handler,
        request: dict[str, Any],
        kwargs: dict[str, str],
        claim: Claim[Any] | None,
    ) -> None:
        if claim is None:
            return fetcher.free()
        running = _Running(
            self._connections, handler, claim, self._tasks[request["task"]], request, kwargs, fetcher
        )
        worker_state.task_accepted(running)
        self._events.add(
            "task-received",
            running.id,
            name=running.name,
            args=request["argsrepr"],
            kwargs=request["kwargsrepr"],
            root_id=request["root_id"],
            parent_id=request["parent_id"],
            retries=0,
        )
        self._events.add("task-started", running.id)
        if handler.loop is engine_loop:
            spawn(self._run_coroutine(running))
        elif handler.loop:
            handler.loop.soon(spawn, self._run_coroutine(running))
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
        """Pass on what the tasks that have ended reported, all in one batch."""
        self._collecting = False
        while self._ended:
            running = self._ended.popleft()
            verdict = running.reported
            worker_state.task_ready(running)
            if type(verdict) is Failed:
                self._events.add(
                    "task-failed", running.id, exception=f"CallFailed({verdict.label!r})", traceback=""
                )
            elif running.claim.stopped and running.claim.grant.kind is Kind.CALL:
                self._events.add("task-revoked", running.id, terminated=True, signum=None, expired=False)
            else:
                runtime = time.time() - running.time_start
                self._events.add("task-succeeded", running.id, result=verdict.label, runtime=runtime)
            # The slot is free at once: the verdict is ahead of any new claim on the way to Redis.
            self._connections.settle(running.claim, verdict, running.id, running.body)
            running.free_slot()
            del running.request["attempt"]  # So that both go without the garbage collector.


class _Running(Attempt):
    """Also stands in for Celery's `Request`, so that `inspect active` and Flower list it."""

    acknowledged = True

    def __init__(
        self,
        connections: Connections,
        handler: Handler,
        claim: Claim[Any],
        task: Any,
        request: dict[str, Any],
        kwargs: dict[str, str],
        fetcher: Fetcher,
    ) -> None:
        super().__init__(connections, handler, claim, request["id"])
        self.task, self.type, self.name = task, request["task"], request["shadow"]
        self.request, self.kwargs = request, kwargs
        request["attempt"] = self
        self.time_start = time.time()
        self.reported: Verdict = _NO_REPORT
        self.body: Any = None
        self._fetcher: Fetcher | None = fetcher

    def report(self, verdict: Verdict, body: Any = None) -> None:
        self.reported, self.body = verdict, body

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


_NO_REPORT = Lost()
