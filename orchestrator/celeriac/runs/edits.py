"""Checking the arguments that a person approves in place of Claude's."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from celeriac.errors import InvalidInput
from celeriac.store.schema import JobDoc, RunDoc
from celeriac_workers.engine.claims import Grant
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.schema import InvalidArguments
from celeriac_workers.tools.tool import Tool

MOST_BYTES = 64_000


def check(
    find: Callable[[str], Tool | None], run: RunDoc, data: bytes, job: JobDoc, old: bytes, new: bytes
) -> None:
    """From a thread, since validators and `key=` are users' code."""
    if (tool := find(job.name)) is None:
        raise InvalidInput(
            f"An edit is checked by its tool, and this process has no '{job.name}'. Import the app."
        )
    if len(new) > MOST_BYTES:
        raise InvalidInput(
            f"Edited arguments may have {MOST_BYTES:,} bytes. Deny the call, and say what to change."
        )
    grant = Grant(
        scope=run.id, name=job.name, agent=run.agent, tenant=run.tenant, labels=run.labels, context=data
    )
    claim: Any = SimpleNamespace(scope=run.id, job=job.id, grant=grant, stopped=False)
    try:
        tool.parameters.validate(new)
        same_key = tool.key_for(new, Context(claim, None)) == tool.key_for(old, Context(claim, None))
    except InvalidArguments as error:
        raise InvalidInput(f"These arguments do not fit {job.name}: {error}.") from None
    if not same_key:
        raise InvalidInput(
            "This edit would change the call's key=, which fixed its order. Deny it, and say what to do."
        )
