"""Celeriac as it ships: `celeriac worker`, task events on, `appendfsync always`."""

import asyncio
import contextlib
import os
import time

from benchmarks import refunds, servers
from benchmarks.work import PROGRAM
from celeriac import Budget, Celeriac, run_code

app = Celeriac(history_after=0 if os.environ.get("CELERIAC_HISTORY") else None)


@app.tool
def echo(value: int) -> int:
    return value


# The other tools serve `--scale`.


@app.tool(read_only=True)
async def nap(seconds: float) -> None:
    await asyncio.sleep(seconds)


@app.tool
def work(seconds: float) -> None:
    time.sleep(seconds)


@app.tool(read_only=True)
def text(size: int) -> str:
    return "x" * size


@app.tool(read_only=True)
def prose(size: int, page: int) -> str:
    """Text that compresses as real text does: a page of Python's own manual."""
    from pydoc_data.topics import topics

    return " ".join("".join(topics.values()).split())[page * size : (page + 1) * size]


@app.tool(read_only=True)
def look_up(value: int) -> int:
    return value


@app.tool(approval=True)
def gated(value: int) -> int:
    return value


agent = app.agent("echoer", tools=[echo])
programmer = app.agent("programmer", tools=[run_code, refunds.customers, refunds.orders, refunds.refund])
finder = app.agent("finder", tools=[look_up])
leaf = app.agent("leaf", tools=[gated])
branch = app.agent("branch", tools=[leaf])
scaler = app.agent(
    "scaler",
    tools=[echo, nap, work, text, prose, gated, branch],
    budget=Budget(turns=1_000_000, tokens=1e12),
)


def worker(folder, *flags):
    return servers.python(folder, "celeriac", "worker", "-A", "benchmarks.systems.ours:app", *flags)


def run_all(prompts):
    return [
        run.result() for run in [(programmer if text == PROGRAM else agent).start(text) for text in prompts]
    ]


@contextlib.contextmanager
def serve(folder):
    with servers.redis(folder, "always") as os.environ["CELERIAC_URL"], contextlib.ExitStack() as stack:
        for flags in (("-Q", "turns"), ("-X", "turns")) if servers.APART else [()]:
            stack.enter_context(worker(folder, *flags, "-n", f"w{''.join(flags)}"))
        yield run_all
