"""What goes into the engine (members), and what comes out of a job (verdicts)."""

import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct


class Gate(Struct, omit_defaults=True):
    """A fleet-wide limit: so many at once, and so many starts per `period` milliseconds."""

    name: str
    concurrency: int | None = None
    rate: int | None = None
    period: int | None = None
    per: str | None = None
    """The field of the scope's shared data that tells one tenant's gate from another's."""


class Member(Struct, omit_defaults=True):
    """One job of a round, with the rules that Redis applies to it."""

    name: str
    index: int = -1
    queue: str = ""
    summary: str = ""
    safe: bool = False
    """May run again after its worker is lost."""
    read_only: bool = False
    gated: bool = False
    """Goes to a worker first only to be checked, and may then wait for approval."""
    shared: bool = False
    """Receives the scope's shared data."""
    ask_if_lost: bool = False
    timeout: float | None = None
    soft_timeout: float | None = None
    """Celery's soft time limit, for the pools that have one."""
    retries: int = 0
    key: str | None = None
    gate: Gate | None = None
    error: str | None = None
    """Ends at once with this error, and never runs."""


class Due(NamedTuple):
    """A message to publish. It may be lost, late or doubled without harm."""

    job: str
    sends: int
    scope: str
    queue: str
    name: str
    summary: str
    timeout: float
    soft_timeout: float

    @property
    def task_id(self) -> str:
        # Workers discard an id that was once revoked, so each send has its own.
        return self.job if self.sends == 1 else f"{self.job}.{self.sends}"


def job_of(task_id: str) -> str:
    return task_id.partition(".")[0]


def is_body(job: str) -> bool:
    return job.endswith("-body")


class Verdict(NamedTuple):
    """How a claim ends. Build one with the functions below; `settle.lua` acts on it."""

    fields: dict[str, Any]
    blobs: tuple[bytes, ...] = ()
    label: str = ""
    """For logs and task events, so it holds nothing that a tool was given or produced."""

    @property
    def is_failure(self) -> bool:
        return bool(self.fields["type"] == "failed")


def returned(output: bytes, media: bytes = b"") -> Verdict:
    return Verdict({"type": "returned"}, (output, media), f"{len(output) + len(media)} bytes")


def failed(text: str, *, label: str, failure: str = "error", trace: str = "", retry: bool = False) -> Verdict:
    fields = {"type": "failed", "failure": failure, "retry": retry}
    return Verdict(fields, (text.encode(), trace.encode()), label)


def again(delay: float, note: str, *, counts: bool = True, new_input: bytes | None = None) -> Verdict:
    fields = {"type": "again", "delay": delay, "note": note, "counts": counts}
    return Verdict(fields, () if new_input is None else (new_input,), "will retry")


def wait(why: Literal["approval", "sleep", "deferred"], **timer: Any) -> Verdict:
    """`timer`: a `delay` in seconds or a `due` time in ms, and the `fallback` outcome it brings."""
    return Verdict({"type": "wait", "why": why, **timer}, (), f"waiting: {why}")


CLEARED = Verdict({"type": "cleared"}, (), "needs no approval")
LOST = Verdict({"type": "lost"}, (), "interrupted")
SETTLED = Verdict({"type": "settled"}, (), "ok")
"""The job ended its own claim, in the same step as its last write."""


class Claim:
    """The right to run a job, until it is settled or taken away."""

    def __init__(self, ref: dict[str, str], grant: dict[str, Any], blobs: list[bytes]) -> None:
        self.ref = ref
        """`job`, `holder` and `token`: what a guarded write must show."""
        self.job = ref["job"]
        self.scope: str = grant["scope"]
        self.name: str = grant["name"]
        self.grant, self.blobs = grant, blobs
        self.stopped = False
        self._on_stop: list[Callable[[], object]] = []

    @property
    def input(self) -> bytes:
        return self.blobs[0]

    @property
    def shared(self) -> bytes:
        return self.blobs[1]

    def stop(self) -> None:
        """The job was cancelled, timed out or given to another worker."""
        if not self.stopped:
            self.stopped = True
            for callback in self._on_stop:
                callback()

    def on_stop(self, callback: Callable[[], object]) -> None:
        """From any thread. The callback may be called twice."""
        self._on_stop.append(callback)
        if self.stopped:
            callback()

    def wait_stopped(self, timeout: float | None) -> bool:
        event = threading.Event()
        self.on_stop(event.set)
        try:
            return event.wait(timeout)
        finally:
            self._on_stop.remove(event.set)
