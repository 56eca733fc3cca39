"""`run_code` as a tool. Its call starts the program's run, and waits for that without holding a slot."""

import importlib.util
from collections.abc import Callable
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field

from celeriac.builtins import refuse
from celeriac.claude.context import user_message
from celeriac.errors import DefinitionError
from celeriac.store.run_store import RunStore
from celeriac.store.runs import NewRun, Start
from celeriac_workers.engine.verdicts import Settled
from celeriac_workers.text import shorten
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.options import Queue
from celeriac_workers.tools.tool import Tool

NAME = "run_code"
_DESCRIPTION = """\
Run a Python program that calls your tools. Use it when many calls, or large results, would otherwise \
pass through you: only what it prints, and its last expression, come back.

Await at the top level. Calls under one asyncio.gather run in parallel, up to 10,000. A call that fails or \
is denied raises RuntimeError; catch it inside each coroutine, as gather takes no keywords. Approvals and \
sleeps may take days. The program is type-checked before it runs. It has json, re, math, datetime, \
collections, itertools and statistics, and no files, network, generators or exception classes."""


def run_code(code: str) -> Any:
    """Put it in an agent's `tools`, and Claude can write programs that call the others."""
    raise DefinitionError("run_code is for Claude to call. Put it in an agent's tools=.")


class RunCode(Tool):
    delegates = True


def make_run_code(store: Callable[[], RunStore], options: dict[str, Any]) -> Tool:
    async def start(context: Context, code: Annotated[str, Field(pattern=r"\S", max_length=200_000)]) -> Any:
        parent = await store().runs.get(context.run_id)
        config = replace(parent.config, program=True, limits=(), notify=None)
        run = NewRun(
            parent.agent,
            f"A program: {shorten(' '.join(code.split()), 180)}",
            {},
            config,
            parent.trace_context,
        )
        message = user_message([{"type": "text", "text": code}])
        await store().runs.start_sub_agent(context._claim, Start("", run, b"", [message]))
        return Settled("RETRY", "waiting: program")

    if not importlib.util.find_spec("pydantic_monty"):
        raise DefinitionError("run_code needs its interpreter. Install Celeriac with the extra `code`.")
    if options.get("name", NAME) != NAME:
        raise DefinitionError("run_code cannot take name=. Leave it out.")
    repeats = "A program's calls have their own options"
    refuse(
        options | {"name": NAME},
        queue="It runs where turns do",
        retries="That would repeat the program's calls",
        on_lost=repeats,
        read_only=repeats,
        idempotent=repeats,
    )
    given = {"name": NAME, "description": _DESCRIPTION, **options, "idempotent": True, "queue": Queue.TURNS}
    return RunCode.from_function(start, given)
