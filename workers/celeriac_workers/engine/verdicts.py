"""How a claim ends. `settle.lua` acts on each."""

from typing import Literal

from msgspec import Struct

from celeriac_workers.engine import ops, pieces
from celeriac_workers.engine.op import Op
from celeriac_workers.engine.schema import Fallback

TaskState = Literal["SUCCESS", "FAILURE", "RETRY", "IGNORED"]


class Verdict(Struct, frozen=True, gc=False):
    @property
    def state(self) -> TaskState:
        """Of its Celery task. One that waits is RETRY, since it is not done and may run again."""
        return _STATES.get(type(self), "RETRY")

    @property
    def label(self) -> str:
        """For logs and task events, so it holds nothing that a tool was given or produced."""
        raise NotImplementedError

    def op(self, token: str) -> Op[None] | None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.label)


class Returned(Verdict, frozen=True, gc=False):
    output: bytes
    media: bytes = b""

    @property
    def is_large(self) -> bool:
        return len(self.output) > pieces.FIRST or len(self.media) > pieces.FIRST

    @property
    def label(self) -> str:
        return f"{len(self.output) + len(self.media)} bytes"

    def op(self, token: str) -> Op[None]:
        return ops.returned(
            token=token,
            output=self.output[: pieces.FIRST],
            output_size=len(self.output),
            media=self.media[: pieces.FIRST] or None,
            media_size=len(self.media) or None,
        )


class Failed(Verdict, frozen=True, gc=False):
    text: str
    error_type: str
    failure: str = "error"
    traceback: str = ""
    retry: bool = False

    @property
    def label(self) -> str:
        return self.error_type

    def op(self, token: str) -> Op[None]:
        error, traceback = self.text.encode(), self.traceback.encode() or None
        return ops.failed(
            token=token, failure=self.failure, retry=self.retry, error=error, traceback=traceback
        )


class Again(Verdict, frozen=True, gc=False):
    """Run it again in `delay` seconds."""

    delay: float
    note: str
    counts: bool = True
    """As a failure."""
    new_input: bytes | None = None

    @property
    def label(self) -> str:
        return "will retry"

    def op(self, token: str) -> Op[None]:
        return ops.again(
            token=token, delay=self.delay, note=self.note, counts=self.counts, new_input=self.new_input
        )


class Wait(Verdict, frozen=True, gc=False):
    """Its outcome comes from elsewhere, or is `fallback` after `delay` seconds."""

    why: Literal["approval", "sleep", "deferred"]
    delay: float | None = None
    fallback: Fallback | None = None

    @property
    def label(self) -> str:
        return f"waiting: {self.why}"

    def op(self, token: str) -> Op[None]:
        return ops.wait(token=token, why=self.why, delay=self.delay, fallback=self.fallback)


class Cleared(Verdict, frozen=True, gc=False):
    @property
    def label(self) -> str:
        return "needs no approval"

    def op(self, token: str) -> Op[None]:
        return ops.cleared(token=token)


class Lost(Verdict, frozen=True, gc=False):
    """The code was stopped, and gave no outcome."""

    @property
    def label(self) -> str:
        return "interrupted"

    def op(self, token: str) -> Op[None]:
        return ops.lost(token=token)


class Settled(Verdict, frozen=True, gc=False):
    """The job ended its own claim, in the same step as its last write."""

    ends_as: TaskState = "SUCCESS"
    said: str = "ok"

    @property
    def state(self) -> TaskState:
        return self.ends_as

    @property
    def label(self) -> str:
        return self.said

    def op(self, token: str) -> None:
        return None


_STATES: dict[type, TaskState] = {Returned: "SUCCESS", Failed: "FAILURE", Lost: "FAILURE", Cleared: "IGNORED"}
