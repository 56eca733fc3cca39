"""A round as a Celery chord: `chord(group(calls), next_turn)`, with Celery's own two classes.

Applying it has `RoundBackend.apply_chord` open the round in Redis, and hands each member to
`Canvas`. A member's message leaves when Redis says that its limits and its window allow. The last
member to report hands in the body that it carries, which leaves in the same way. What falls due in a
process that has no such signature in hand, after a timer or a rescue, is signed anew.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

from celery import Signature

from celeriac_workers.celery.backend import RoundBackend
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Due, DueJob, Kind, Member, job_id, task_id

NO_TIME_LIMIT = 30 * 24 * 3600
"""Celery has no way to lift a global limit for one message, so turns ask for a month."""
_BODIES_KEPT = 2000
GRACE = 0.1  # Our own timer should fire first; Celery's limit then stops the code.
_TO_UNWIND = 0.5  # Between the exception of the soft limit and the kill of the hard one.


def task_name(app_name: str, kind: Kind) -> str:
    return f"celeriac.{app_name}.{'turn' if kind is Kind.TURN else 'call'}"


def job_of(task: str) -> str:
    return task.partition(".")[0]


class JobSignature(Signature):
    """Celery copies a signature and makes a result for it several times on its way through a chord,
    which would cost more than the whole call. This one is used once, and stands for its own result."""

    member: Member
    input: bytes
    draft: "Draft"

    def clone(self, *_: Any, **__: Any) -> Self:
        return self

    def freeze(
        self, _id: str | None = None, group_id: str | None = None, chord: Any = None, **_: Any
    ) -> Self:
        if chord:
            self["options"].update(chord=chord, group_id=group_id)
        return self

    def then(self, *_: Any, **__: Any) -> None:
        """Results are kept with the run."""

    def apply_async(self, *_: Any, **__: Any) -> Self:
        self.draft.in_hand[self["kwargs"]["job"]] = self
        return self


def _sign(task: str, job: str, name: str, queue: str) -> JobSignature:
    signature: JobSignature = dict.__new__(JobSignature)  # Past `Signature.__init__`, for the same reason.
    options, kwargs = {"task_id": job, "queue": queue}, {"job": job, "name": name}
    dict.update(
        signature, task=task, args=(), kwargs=kwargs, options=options, subtask_type=None, immutable=True
    )
    return signature


class Draft:
    """A round that a running job opens. The chord takes it for its app, since a real app's `backend` is
    the user's."""

    conf = SimpleNamespace(task_always_eager=False)
    current_worker_task = None

    def __init__(self, canvas: "Canvas", claim: Claim[Any], round_id: str) -> None:
        self.backend, self.claim, self.id = canvas.backend, claim, round_id
        self.early = False
        """The members of the next chord go out at once, and not when the round is sealed."""
        self.in_hand: dict[str, JobSignature] = {}
        self._canvas = canvas

    def signature(self, member: Member, given: bytes = b"") -> JobSignature:
        task = self._canvas.task_names[member.kind]
        signature = _sign(task, job_id(self.id, member.index), member.name, member.queue)
        signature.member, signature.input, signature.draft = member, given, self
        return signature

    def producer_or_acquire(self, _: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def GroupResult(self, _: str, members: list[JobSignature], **__: Any) -> list[JobSignature]:
        return members


class Canvas:
    """One per process, on the engine loop."""

    def __init__(self, app_name: str, backend: RoundBackend) -> None:
        self.backend = backend
        self.task_names = {kind: task_name(app_name, kind) for kind in Kind}
        self._carried: dict[str | None, dict[str, Any]] = {}
        self._drafts: dict[str, Draft] = {}

    @contextlib.contextmanager
    def draft(self, claim: Claim[Any], round_id: str) -> Iterator[Draft]:
        self._drafts[round_id] = Draft(self, claim, round_id)
        try:
            yield self._drafts[round_id]
        finally:
            del self._drafts[round_id]

    def carry(self, body: dict[str, Any]) -> None:
        """Keep a member's body in hand, in case its outcome is the last. Often another process's is."""
        self._carried[body["kwargs"].get("job")] = body
        if len(self._carried) > _BODIES_KEPT:
            del self._carried[next(iter(self._carried))]

    def signatures(self, due: Due) -> Iterator[dict[str, Any]]:
        """The tasks to publish now."""
        body_id, draft = job_id(due.round, None), self._drafts.get(due.round)
        body = _sign(self.task_names[Kind.TURN], body_id, due.body_name, due.body_queue)
        for job in due.jobs:
            name = job_id(due.round, job.index)
            signature: Any
            if job.index < 0:
                signature = self._carried.pop(name, body)
            elif not (signature := draft and draft.in_hand.pop(name, None)):
                signature = _sign(self.task_names[job.kind], name, job.name, job.queue)
                signature.freeze(group_id=due.round, chord=body if job.kind is Kind.CALL else None)
            yield {**signature, "options": signature["options"] | _options(due, job, name)}


def _options(due: Due, job: DueJob, name: str) -> dict[str, Any]:
    options: dict[str, Any] = {
        "task_id": task_id(name, job.number),
        "root_id": due.root,
        "parent_id": job.parent or None,
        "shadow": job.name,
        # What Flower shows and searches. It finds a run's tasks by `kwargs:run=ID`.
        "argsrepr": f"({job.summary})",
        "kwargsrepr": f"{{'run': {due.scope!r}}}",
    }
    if job.kind is Kind.TURN:
        options.update(shadow=f"{job.name}.turn", time_limit=NO_TIME_LIMIT, soft_time_limit=NO_TIME_LIMIT)
    elif job.kind is Kind.CALL:
        options["group_index"] = job.index
    if job.timeout:
        options.update(soft_time_limit=job.timeout + GRACE, time_limit=job.timeout + GRACE + _TO_UNWIND)
    if job.soft_timeout:
        options["soft_time_limit"] = job.soft_timeout
    return options
