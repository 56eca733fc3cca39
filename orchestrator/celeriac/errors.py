"""Every error that Celeriac raises."""

from celeriac_workers.errors import CeleriacError as CeleriacError
from celeriac_workers.errors import ConfigError as ConfigError
from celeriac_workers.errors import DefinitionError as DefinitionError
from celeriac_workers.errors import RedisFull as RedisFull
from celeriac_workers.errors import RedisUnavailable as RedisUnavailable


class InvalidInput(CeleriacError, ValueError):
    """A prompt, an id, a value or a file cannot be used. Nothing was stored."""


class NotFound(CeleriacError, LookupError):
    """There is no such run or call."""


class Conflict(CeleriacError):
    """The run or the call is not in a state that allows this."""


class HistoryUnavailable(CeleriacError, ConnectionError):
    """The database of `history=` did not answer, or refused."""


class RunStopped(CeleriacError):
    """A run has no answer to give, for `reason`."""

    def __init__(self, run_id: str, reason: str) -> None:
        super().__init__(run_id, reason)
        self.run_id, self.reason = run_id, reason

    def __str__(self) -> str:
        return f"Run {self.run_id}: {self.reason}"


class RunFailed(RunStopped):
    """Mend the cause, then `resume()`."""


class RunCancelled(RunStopped):
    """`send()` continues the conversation."""


class RunPaused(RunStopped):
    """It needs `resume()`."""
