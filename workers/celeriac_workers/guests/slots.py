"""A tool that waits for another run must not keep that run from getting a slot."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from celeriac_workers.errors import CeleriacError

Lender = Callable[[], contextlib.AbstractContextManager[object]]
lender: contextvars.ContextVar[Lender | None] = contextvars.ContextVar("lender", default=None)
"""Set by a pool that can give a waiting call's slot to others."""


def no_slot(cause: str) -> CeleriacError:
    return CeleriacError(
        f"A tool waits for another run, and {cause}. Put that agent in `tools=` instead: "
        "a sub-agent holds no slot while it works"
    )


@contextlib.contextmanager
def lent() -> Iterator[bool]:
    """Yields whether the slot is free for others meanwhile."""
    lend = lender.get()
    with lend() if lend else contextlib.nullcontext():
        yield lend is not None
