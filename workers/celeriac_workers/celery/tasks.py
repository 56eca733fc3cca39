"""The Celery task behind turns and calls."""

import asyncio
import contextvars
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar

from celery import Task
from celery.exceptions import Ignore, Retry

from celeriac_workers import telemetry
from celeriac_workers.celery.backend import CallFailed, RoundBackend
from celeriac_workers.celery.connections import Connections
from celeriac_workers.celery.handlers import Handler, Place
from celeriac_workers.compat import celery_names
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Kind
from celeriac_workers.engine.verdicts import Again, Lost, Verdict
from celeriac_workers.guests import loops as guest_loops
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools.call import verdict_for

_TO_JOIN = 2.0  # After this long the job is left to the rescuer, so that the slot serves other tasks.


class Attempt:
    """One claimed job, on its way through Celery's tracer."""

    def __init__(self, connections: Connections, handler: Handler, claim: Claim[Any], task_id: str) -> None:
        self.connections, self.handler, self.claim, self.id = connections, handler, claim, task_id
        self.verdict: Verdict | None = None

    def execute(self) -> Verdict:
        if self.handler.place is Place.ENGINE_LOOP:
            return engine_loop.wait(self.execute_async())
        if self.handler.place is Place.GUEST_LOOP:
            return guest_loops.wait(self.claim.name, self.execute_async, self.on_stranded)
        verdict = contextvars.copy_context().run(self._execute_here)  # What it sets stays its own.
        if celery_names.child_was_told_to_exit():  # The tool's SystemExit was prefork ending this child.
            raise SystemExit(1)
        return verdict

    def _execute_here(self) -> Verdict:
        self.enter()
        verdict: Verdict = self.handler.run(self.claim)
        return verdict

    def enter(self) -> None:
        """Set the context variables of its job."""
        telemetry.current_job.set((self.claim.scope, self.claim.job))

    def on_stranded(self) -> None:
        """Another call blocks the loop that this one has begun on. If it may, it begins again elsewhere."""
        if self.claim.grant.safe and not self.claim.stopped:
            self.claim.stop()
            self.claim.claimant.settle(self.claim, Again(0, "its loop was blocked", counts=False))

    async def execute_async(self) -> Verdict:
        self.enter()
        try:
            verdict: Verdict = await self.handler.run(self.claim)
        except BaseException as error:  # No pool stops a coroutine this way, so it is the job's own.
            telemetry.log_failure(self.claim.name, error)
            verdict = verdict_for(error) if self.claim.grant.kind is Kind.CALL else Again(5, "internal error")
        return verdict

    def report(self, verdict: Verdict, body: Any = None) -> None:
        """Blocks until Redis has the verdict, however long Redis is away."""

        async def settle() -> None:
            stored = asyncio.Event()
            self.connections.settle(self.claim, verdict, body, stored.set)
            await stored.wait()

        engine_loop.wait(settle())


class JobTask(Task):
    connections: ClassVar[Callable[[], Connections]]
    kind: ClassVar[Kind]

    ignore_result = True
    store_errors_even_if_ignored = False
    track_started = False
    serializer = "json"
    typing = False
    rate_limit = None
    throws = (CallFailed,)
    # With a prefetch of one, a late ack keeps a worker from taking more than it has slots for.
    acks_late = True
    reject_on_worker_lost = False
    retry_on_worker_lost = False

    @cached_property
    def backend(self) -> RoundBackend:
        return RoundBackend(self.app, serializer="json")

    def run(self, job: str, name: str) -> Verdict:
        """A call only returns or raises. Celery then takes its outcome to the backend's chord hook."""
        request = self.request
        # Our own pool has claimed the job already, and has run it too if it is a coroutine.
        attempt: Attempt | None = getattr(request, "attempt", None)
        if attempt is None:
            attempt = request.attempt = engine_loop.wait(self._claim(job, name, request.id))
        if attempt is None:
            raise Ignore  # The message was late or doubled, or this worker lacks the code.
        try:
            verdict = attempt.verdict or attempt.execute()
        except BaseException:  # The pool is stopping the task, which has no outcome.
            request.attempt = None
            attempt.report(Lost())
            raise
        state = verdict.state
        # Only a call is a member of a chord, and one that is to go on has no outcome yet.
        if attempt.claim.grant.kind is not Kind.CALL or state in ("RETRY", "IGNORED"):
            attempt.report(verdict)
            request.attempt = None
        if state == "SUCCESS":
            return verdict
        if state == "FAILURE":
            raise CallFailed(verdict.label, verdict)
        raise Retry(verdict.label) if state == "RETRY" else Ignore()

    async def _claim(self, job: str, name: str, task_id: str) -> Attempt | None:
        connections = type(self).connections()
        if not (joining := connections.join()).done():
            await asyncio.wait([joining], timeout=_TO_JOIN)
        if not joining.done():
            return None
        handler = connections.handlers.find(self.kind, name)
        if handler is None:
            joining.result().decline(job)
            return None
        answer: asyncio.Future[Claim[Any] | None] = asyncio.get_running_loop().create_future()
        joining.result().claim(job, task_id, partial(_hand_over, answer))
        claim = await answer
        return Attempt(connections, handler, claim, task_id) if claim else None


def _hand_over(answer: "asyncio.Future[Claim[Any] | None]", claim: Claim[Any] | None) -> None:
    if not answer.cancelled():
        answer.set_result(claim)
    elif claim:  # The pool stopped the task meanwhile.
        claim.claimant.settle(claim, Lost())
