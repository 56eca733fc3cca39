"""An agent as a Celery task, for beat, countdowns and chains.

A broker can lose a message with its worker, or hand it to one that lacks the agent. So the task is
kept in Redis as a job, from when it is sent. The job starts the run and waits for it. Then Celery's
tracer finishes the task with the request that it was sent with, so results, links and chains work as for
any other.
"""

import hashlib
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar

import msgspec
from celery import Task, current_task, uuid
from celery.app.trace import trace_task
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore
from celery.states import SUCCESS
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_iso8601, maybe_make_aware
from celery.worker.request import Request
from kombu.utils import json as celery_json
from pydantic_core import to_jsonable_python

from celeriac import inputs
from celeriac.errors import (
    CeleriacError,
    ConfigError,
    HistoryUnavailable,
    InvalidInput,
    RedisFull,
    RedisUnavailable,
    RunCancelled,
    RunFailed,
    RunStopped,
)
from celeriac.runs.run import Run
from celeriac.store.run_store import RunStore
from celeriac_workers.celery.binding import Binding
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Kind, Member, job_id
from celeriac_workers.engine.verdicts import Again, Failed, Returned, Settled, Verdict
from celeriac_workers.errors import ReplicasBehind
from celeriac_workers.loops import engine_loop
from celeriac_workers.telemetry import log

SUFFIX = ".start"
# What Celery needs of a request to finish its task, and the options of `apply_async` that give it.
_REQUEST = {"root_id": "root_id", "parent_id": "parent_id", "group": "group_id", "group_index": "group_index"}
_REQUEST |= {"chord": "chord", "chain": "chain", "callbacks": "link", "errbacks": "link_error"}
_REQUEST |= {"reply_to": "reply_to", "ignore_result": "ignore_result"}


class Pending(msgspec.Struct):
    """A start that has been sent."""

    id: str
    agent: str
    prompt: list[Any]
    context: str
    request: str
    """In Celery's JSON, which keeps the dates and the like of other tasks' arguments."""
    expires: float | None = None
    settings: str = "{}"


class Outcome(msgspec.Struct):
    status: str = "done"
    reason: str = ""
    answer: Any = None

    def error(self, run_id: str) -> RunStopped | None:
        kind = {"failed": RunFailed, "cancelled": RunCancelled}.get(self.status)
        return kind(run_id, self.reason) if kind else None


class HiddenRequest(Request):
    def info(self, safe: bool = False) -> Any:
        return super().info(safe=True)  # So that `celery inspect` shows no prompt and no context.


class StartTask(Task):
    binding: ClassVar[Callable[[], Binding]]
    store: ClassVar[Callable[[], RunStore]]
    start: ClassVar[Callable[[Pending], Run[Any]]]

    Request = HiddenRequest
    acks_late = True
    typing = False
    throws = (CeleriacError,)
    resultrepr_maxsize = 1  # The answer stays out of logs.

    def apply_async(
        self, args: Any = None, kwargs: Any = None, task_id: str | None = None, **options: Any
    ) -> Any:
        task_id, given = task_id or uuid(), dict(options)
        given["link"], given["link_error"] = (
            maybe_list(given.get("link")),
            maybe_list(given.get("link_error")),
        )
        given.setdefault("reply_to", self.app.thread_oid)
        if current_task and (sender := current_task.request).id:
            given = {"root_id": sender.root_id or sender.id, "parent_id": sender.id} | given
        request = {field: given.get(option) for field, option in _REQUEST.items()}
        pending = _pending(task_id, args or (), kwargs, request, self._moment(options.get("expires")))
        due = self._moment(options.get("eta") or options.get("countdown"))
        try:
            if self.app.conf.task_always_eager:
                raise ConfigError("No worker takes it")
            engine_loop.wait(self._keep(type(self).store(), pending, due))
        except ReplicasBehind:
            raise
        except (ConfigError, RedisUnavailable, RedisFull):  # The broker may be another, and still take it.
            return super().apply_async(args, kwargs, task_id, **options)
        return self.AsyncResult(task_id)

    def run(self, *earlier: Any, **given: Any) -> Any:
        """In a chain, `earlier` holds the previous task's result."""
        request = self.request
        if outcome := getattr(request, "outcome", None):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome.answer
        kept = {field: getattr(request, field, None) for field in _REQUEST}
        pending = _pending(request.id or uuid(), earlier, given, kept, None)
        if request.is_eager or request.called_directly:
            return to_jsonable_python(type(self).start(pending).result())
        # It came as a message after all. Waiting here and not by `retry()`, whose message may need that
        # same Redis.
        while True:
            try:
                engine_loop.wait(self._keep(type(self).store(), pending, None))
            except (RedisUnavailable, RedisFull) as error:
                log.warning("Run %s waits to start: %s", request.id, error)
                time.sleep(2)
            else:
                raise Ignore

    def serve(self, claim: Claim[Any]) -> Verdict:
        """The job: start the run or, once that has ended, finish the task."""
        pending = msgspec.json.decode(claim.grant.input, type=Pending)
        if claim.grant.reply:
            outcome = msgspec.json.decode(claim.grant.reply, type=Outcome)
            return self._finish(claim, pending, outcome.error(pending.id) or outcome)
        if pending.expires and pending.expires < time.time():
            self.backend.mark_as_revoked(pending.id, "expired")
            return Returned(b"null")
        try:
            type(self).start(pending)
        except (ConfigError, RedisUnavailable, RedisFull, HistoryUnavailable) as error:
            log.warning("Run %s waits to start: %s", pending.id, error)
            return Again(2, str(error), counts=False)
        except CeleriacError as error:
            log.error("Run %s cannot start: %s", pending.id, error)
            return self._finish(claim, pending, error)
        engine_loop.wait(type(self).store().patient.runs.wait_as_task(claim, pending.id))
        return Settled("RETRY", "waiting: run")

    def _finish(self, claim: Claim[Any], pending: Pending, outcome: Outcome | Exception) -> Verdict:
        request = celery_json.loads(pending.request) | {
            "id": pending.id,
            "delivery_info": {},
            "outcome": outcome,
        }
        try:  # The tracer would fail the task for good if the backend or the broker were away.
            is_stored = (
                not isinstance(self.backend, DisabledBackend)
                and self.backend.get_state(pending.id) == SUCCESS
            )
            if any(request[steps] for steps in ("chain", "chord", "callbacks", "errbacks")):
                with self.app.connection_for_write() as connection:
                    connection.ensure_connection(max_retries=0)
        except Exception as error:
            log.warning("The task of run %s waits to finish: %r", pending.id, error)
            return Again(2, type(error).__name__, counts=False)
        # A result is stored after its next steps are sent, and before its chord is counted down.
        if not (
            is_stored and claim.grant.attempt > 1 and isinstance(outcome, Outcome) and not request["chord"]
        ):
            trace_task(self, pending.id, (), {}, request, app=self.app)
        kind = type(outcome).__name__
        return Returned(b"null") if isinstance(outcome, Outcome) else Failed(kind, kind)

    async def _keep(self, store: RunStore, pending: Pending, due: float | None) -> None:
        queue = type(self).binding().turn_queue
        job = Member(
            name=pending.agent + SUFFIX, kind=Kind.START, index=0, queue=queue, safe=True, retries=100
        )
        delay = max(due - time.time(), 0) if due else 0
        await store.schedule(_round_of(pending.id), pending.id, job, msgspec.json.encode(pending), delay)

    def _moment(self, when: datetime | str | float | None) -> float | None:
        if isinstance(when, datetime | str):
            return float(
                maybe_make_aware(maybe_iso8601(when), self.app.timezone, naive_as_utc=True).timestamp()
            )
        return time.time() + when if when else None


def _pending(
    task_id: str, earlier: Any, given: dict[str, Any], request: dict[str, Any], expires: float | None
) -> Pending:
    if unknown := given.keys() - {"agent", "prompt", "context", "settings"}:
        raise InvalidInput(f"An agent's task takes no {min(unknown)}=. Give a run's settings to agent.s().")
    results = [
        result if isinstance(result, str) else inputs.encode_value(result, "The result")[0].decode()
        for result in earlier
        if result is not None
    ]
    prompt = [*given["prompt"], *results]
    return Pending(
        task_id,
        given["agent"],
        prompt,
        given["context"],
        celery_json.dumps(request),
        expires,
        given.get("settings", "{}"),
    )


def _round_of(task_id: str) -> str:
    return hashlib.sha256(task_id.encode()).hexdigest()[:24]


def job_of(task_id: str) -> str:
    """The job that keeps this task, if it is a start."""
    return job_id(_round_of(task_id), 0)


def declare(
    celery: Any,
    name: str,
    binding: Callable[[], Binding],
    store: Callable[[], RunStore],
    start: Callable[[Pending], Run[Any]],
) -> Any:
    needs: dict[str, Callable[..., Any]] = {"binding": binding, "store": store, "start": start}
    base = type("StartTask", (StartTask,), {key: staticmethod(value) for key, value in needs.items()})
    return celery.task(name=f"celeriac.{name}.start", base=base, bind=True, shared=False, autoretry_for=())(
        StartTask.run
    )
