"""The heart of our pool: take fetched messages, claim their jobs, and run them through Celery's tracer."""

import asyncio
import base64
import contextlib
import contextvars
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from celery import signals
from celery.app.trace import build_tracer
from celery.worker import state as worker_state

from celeriac_workers.celery import messages
from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.handlers import Handler, Place
from celeriac_workers.celery.pool.other_tasks import OtherTask
from celeriac_workers.celery.pool.task_events import TaskEvents
from celeriac_workers.celery.tasks import Attempt
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.intake import Intake, Slots, Taken
from celeriac_workers.engine.schema import Kind
from celeriac_workers.engine.verdicts import Lost, Returned, Verdict
from celeriac_workers.guests import loops as guest_loops
from celeriac_workers.guests import slots
from celeriac_workers.guests.threads import Threads
from celeriac_workers.loops import engine_loop, spawn
from celeriac_workers.telemetry import log

DEFAULT_SLOTS = 100
TURN_SLOTS = 1000
_MOST_LENT = 2000
_TASK_SIGNALS = (signals.task_prerun, signals.task_postrun, signals.task_success, signals.task_failure)


class Dispatcher:
    """Lives on the engine loop. `other` gets each message that is not a job.

    For an attached app it takes from shortcuts, which hold only jobs, and with a `size` of 0 only turns.
    """

    def __init__(
        self,
        binding: Binding,
        queues: Callable[[], list[str]],
        size: int,
        other: Callable[[OtherTask], None],
    ) -> None:
        self.threads, self._other = Threads(), other
        self.connections = connections = binding.connections
        self._hostname = binding.profile.name or socket.gethostname()
        self.events = TaskEvents(binding.celery, connections.broker, self._hostname)
        self._tasks = {name: binding.celery.tasks[name] for name in connections.canvas.task_names.values()}
        self._tracers = {
            name: build_tracer(name, task, hostname=self._hostname, app=binding.celery)
            for name, task in self._tasks.items()
        }
        self._ended: deque[_Running] = deque()
        self._collecting = False
        self._lent: set[object] = set()
        self._queues, self._turns, self._attached = queues, binding.turn_queues, binding.attached
        self.tool_slots, self._turn_slots = Slots(self._call_lists, size), Slots(self._turn_lists, TURN_SLOTS)
        self._opening = spawn(self._open())

    async def _open(self) -> None:
        connections = self.connections
        self._claimant = await asyncio.shield(connections.join())
        self._prefixes = connections.queues.prefixes(self._attached)
        both = [self.tool_slots, self._turn_slots]
        self._intake = Intake(
            connections.client, self._claimant, both, self._prefixes, connections.handlers.names, self._take
        )

    def _turn_lists(self) -> list[str]:
        return [self._prefixes.turn + queue for queue in self._queues() if queue in self._turns]

    def _call_lists(self) -> list[str]:
        if self._attached:
            return [self._prefixes.call + queue for queue in self._queues() if self.tool_slots.size]
        return [self._prefixes.call + queue for queue in self._queues() if queue not in self._turns]

    def close(self) -> None:
        if not self._opening.cancel() and not self._opening.cancelled():
            self._intake.close()

    async def drain(self) -> None:
        self.close()
        if self._opening.done() and not self._opening.cancelled():
            await self._intake.drained()
            while self._lent:
                await asyncio.sleep(0.05)
            await self._intake.drained()
            self.events.flush()
            await self._claimant.settled()

    def resize(self, size: int) -> None:
        self.tool_slots.size = size
        if self._opening.done():
            self._intake.look_again()

    def _take(self, taken: Taken) -> None:
        try:
            found = self._read(taken)
        except Exception as error:
            log.error("Dropped a message on %s that is not a Celery task: %r", taken.queue, error)
            self._intake.release(taken.token)
            return self._intake.free(taken.slots)
        if isinstance(found, OtherTask):
            return self._other(found)
        request, kwargs = found
        handler = self.connections.handlers.find(self._tasks[request["task"]].kind, kwargs["name"])
        if taken.claim:
            assert handler
            return self._claimant.when_safe(
                taken.claim, partial(self._start, taken.slots, handler, request, kwargs)
            )
        # Celery itself wrote this message, or Redis did not know that we have the code.
        self._intake.release(taken.token)
        if handler:
            self._intake.register_again()
            self._claimant.claim(
                kwargs["job"], request["id"], partial(self._start, taken.slots, handler, request, kwargs)
            )
        else:
            self._claimant.decline(kwargs["job"])
            self._intake.free(taken.slots)

    def _read(self, taken: Taken) -> OtherTask | tuple[dict[str, Any], dict[str, str]]:
        """For a job: its task's request and arguments."""
        if taken.due:
            [signature] = self.connections.canvas.signatures(taken.due)
            (request, embedded), kwargs = messages.task_parts(signature, self._hostname), signature["kwargs"]
        else:
            message = msgspec.json.decode(taken.message or b"")
            request, body = message["headers"], message["body"]
            if request.get("task") not in self._tasks:
                return OtherTask(self._intake, taken, message)
            encoded = message["properties"].get("body_encoding") == "base64"
            _, given, embedded = msgspec.json.decode(base64.b64decode(body) if encoded else body)
            kwargs = {"job": given["job"], "name": given["name"]}
        prefix = self._prefixes.call if taken.slots is self.tool_slots else self._prefixes.turn
        delivery = {"exchange": "", "routing_key": taken.queue.removeprefix(prefix)}
        request.update(embedded, hostname=self._hostname, headers={}, delivery_info=delivery)
        return request, kwargs

    def _start(
        self,
        which: Slots,
        handler: Handler,
        request: dict[str, Any],
        kwargs: dict[str, str],
        claim: Claim[Any] | None,
    ) -> None:
        if claim is None:
            return self._intake.free(which)
        running = _Running(self, handler, claim, self._tasks[request["task"]], request, kwargs, which)
        worker_state.task_accepted(running)
        self.events.add(
            "task-received",
            running.id,
            name=running.name,
            args=request["argsrepr"],
            kwargs=request["kwargsrepr"],
            root_id=request["root_id"],
            parent_id=request["parent_id"],
            retries=0,
        )
        self.events.add("task-started", running.id)
        if handler.place is Place.ENGINE_LOOP:
            spawn(self._run_coroutine(running), contextvars.Context())
            return
        claim.on_stop(running.free_slot)  # Code that is no longer wanted may be slow to stop, or never do.
        # Receivers expect their signals around the call, so then the tracer waits for it on a thread.
        if handler.place is Place.GUEST_LOOP and not signals.task_prerun.receivers:
            guest_loops.start(claim.name, partial(self._run_coroutine, running), running.on_stranded)
        else:
            self.threads.submit(partial(self._trace, running))

    async def _run_coroutine(self, running: "_Running") -> None:
        running.verdict = await running.execute_async()
        if any(
            signal.receivers for signal in _TASK_SIGNALS
        ):  # Their receivers are users' code, and may block.
            self.threads.submit(partial(self._trace, running))
        else:
            self._trace(running)

    @contextlib.contextmanager
    def lend(self, running: "_Running") -> Iterator[None]:
        """From the call's own thread or loop: its slot serves others for the length of the block."""
        if len(self._lent) >= _MOST_LENT:
            raise slots.no_slot(f"{_MOST_LENT:,} tools on this worker are doing so already")
        self._lent.add(mark := object())
        engine_loop.soon(running.free_slot)
        try:
            yield
        finally:
            self._lent.discard(mark)
            engine_loop.soon(running.take_slot)

    def occupy(self, which: Slots) -> None:
        which.busy += 1

    def free(self, which: Slots) -> None:
        self._intake.free(which)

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
            self._announce(running, verdict)
            if type(verdict) is Returned and verdict.is_large:  # So that results cannot pile up in memory.
                self.connections.settle(running.claim, verdict, running.body, running.free_slot)
            else:  # The slot is free at once: the verdict is ahead of any new claim on the way to Redis.
                self.connections.settle(running.claim, verdict, running.body)
                running.free_slot()
            del running.request["attempt"]  # So that both go without the garbage collector.

    def _announce(self, running: "_Running", verdict: Verdict) -> None:
        state, add = verdict.state, self.events.add
        if running.claim.stopped and (running.claim.grant.kind is Kind.CALL or type(verdict) is Lost):
            add("task-revoked", running.id, terminated=True, signum=None, expired=False)
        elif state == "SUCCESS":
            add("task-succeeded", running.id, result=verdict.label, runtime=time.time() - running.time_start)
        elif state == "FAILURE":
            add("task-failed", running.id, exception=f"CallFailed({verdict.label!r})", traceback="")
        elif state == "RETRY":
            add("task-retried", running.id, exception=verdict.label, traceback="")


class _Running(Attempt):
    """Also stands in for Celery's `Request`, so that `inspect active` and Flower list it."""

    acknowledged = True

    def __init__(
        self,
        dispatcher: Dispatcher,
        handler: Handler,
        claim: Claim[Any],
        task: Any,
        request: dict[str, Any],
        kwargs: dict[str, str],
        which: Slots,
    ) -> None:
        super().__init__(dispatcher.connections, handler, claim, request["id"])
        self.task, self.type, self.name = task, request["task"], request["shadow"]
        self.request, self.kwargs = request, kwargs
        request["attempt"] = self
        self.time_start = time.time()
        self.reported: Verdict = _NO_REPORT
        self.body: Any = None
        self._dispatcher, self._slots, self._has_slot = dispatcher, which, True

    def enter(self) -> None:
        super().enter()
        slots.lender.set(partial(self._dispatcher.lend, self))

    def report(self, verdict: Verdict, body: Any = None) -> None:
        self.reported, self.body = verdict, body

    def free_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._dispatcher.free(self._slots)

    def take_slot(self) -> None:
        if not (self._has_slot or self.claim.stopped) and "attempt" in self.request:
            self._has_slot = True
            self._dispatcher.occupy(self._slots)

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
