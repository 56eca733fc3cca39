"""The Celery task behind turns and calls, and the chord backend that takes its outcome."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from billiard import common as billiard_state
from celery import Task, states
from celery.backends.base import DisabledBackend

from celeriac_workers import telemetry
from celeriac_workers.engine import jobs
from celeriac_workers.engine.jobs import Claim, Verdict
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools.call import verdict_for

if TYPE_CHECKING:
    from celeriac_workers.celery.binding import Binding


class CallFailed(Exception):
    """Marks the task as failed in Flower. The message and the traceback are stored with the run."""


class Attempt:
    """One claimed job, on its way through Celery's tracer."""

    def __init__(self, binding: "Binding", claim: Claim) -> None:
        self.binding, self.claim = binding, claim
        self.handler = binding.handler(claim.job, claim.name)
        self.verdict: Verdict | None = None

    def execute(self) -> Verdict:
        assert self.handler
        if self.handler.loop:
            return self.handler.loop.wait(self.execute_async())
        ids = telemetry.current_job.set((self.claim.scope, self.claim.job))
        try:
            verdict: Verdict = self.handler.run(self.claim)
        finally:
            telemetry.current_job.reset(ids)
        if billiard_state._should_have_exited[0]:  # The SystemExit was prefork ending this child.
            raise SystemExit(1)
        return verdict

    async def execute_async(self) -> Verdict:
        assert self.handler
        telemetry.current_job.set((self.claim.scope, self.claim.job))
        try:
            verdict: Verdict = await self.handler.run(self.claim)
        except BaseException as error:  # No pool stops a coroutine this way, so it is the job's own.
            telemetry.log_failure(self.claim.name, error)
            verdict = jobs.again(5, "internal error") if jobs.is_body(self.claim.job) else verdict_for(error)
        return verdict

    def report(self) -> None:
        """Blocks until Redis has the verdict, however long Redis is away."""
        engine_loop.wait(self.binding.settle(self.claim, self.verdict or jobs.LOST))


class RoundBackend(DisabledBackend):
    """Keeps no task results. Recording an outcome and counting the chord down are one step in Redis."""

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if attempt := getattr(request, "attempt", None):
            attempt.report()

    def get_state(self, task_id: str) -> str:
        return str(states.STARTED)  # Asked on revoke. The run, not this backend, knows more.


class JobTask(Task):
    binding: ClassVar["Binding"]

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

    def run(self, job: str, name: str) -> str:
        request = self.request
        # Our own pool has claimed the job already, and has run it too if it is a coroutine.
        attempt: Attempt | None = getattr(request, "attempt", None)
        if attempt is None:
            claim = engine_loop.wait(self.binding.claim(job, name, request.id))
            if claim is None:
                return "left to another worker"
            attempt = request.attempt = Attempt(self.binding, claim)
        try:
            attempt.verdict = attempt.verdict or attempt.execute()
        finally:
            # A body has no chord to report to, and a task that is being killed gets no hook.
            if not request.chord or attempt.verdict is None:
                attempt.report()
        if attempt.verdict.is_failure:
            raise CallFailed(attempt.verdict.label)
        return attempt.verdict.label
