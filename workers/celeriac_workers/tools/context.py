"""What a tool can know about the call that it serves."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import msgspec
from pydantic_core import to_json

from celeriac_workers.engine.claims import Claim
from celeriac_workers.tools.progress import Progress

Reporter = Callable[[Claim[Any], str], None]


def seconds(span: float | timedelta) -> float:
    return span.total_seconds() if isinstance(span, timedelta) else span


@dataclass(frozen=True)
class Deferred:
    """Returned by a tool whose outcome arrives later. See `Context.defer`."""

    timeout: float | None


class Context:
    """Give a tool a parameter of this type. Celeriac fills it in, and Claude never sees it."""

    def __init__(self, claim: Claim[Any], progress: Progress | None) -> None:
        self._claim, self._progress = claim, progress
        self.run_id: str = claim.scope
        self.call_id: str = claim.job
        """The same on every attempt and unique to this call, so it serves as an idempotency key."""
        self.attempt: int = claim.grant.attempt
        """Counts from 1."""
        self.agent: str | None = claim.grant.agent
        self.tenant: str | None = claim.grant.tenant
        self.labels: dict[str, str] = claim.grant.labels

    @cached_property
    def data(self) -> dict[str, Any]:
        """What the caller passed as `context=`."""
        return msgspec.json.decode(self._claim.grant.context or b"{}", type=dict[str, Any])

    @property
    def cancelled(self) -> bool:
        """The call was cancelled or timed out, so its result will not be used."""
        return self._claim.stopped

    def wait_cancelled(self, timeout: float | None = None) -> bool:
        """Sleep in a sync tool, but wake as soon as `cancelled` is true. Returns `cancelled`."""
        return self._claim.wait_stopped(timeout)

    def progress(self, message: object) -> None:
        """Tell watchers how far the call has come, in text or as JSON. Claude does not see it."""
        if self._progress:
            self._progress.report(
                message if isinstance(message, str) else to_json(message, fallback=str).decode()
            )

    def defer(self, timeout: float | timedelta | None = None) -> Any:
        """Return this to give up the slot. The call waits for `run.complete(call_id, value)`."""
        return Deferred(None if timeout is None else float(seconds(timeout)))
