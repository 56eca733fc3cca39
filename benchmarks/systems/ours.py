"""Celeriac as it ships: `celeriac worker`, task events on, `appendfsync always`."""

import asyncio
import contextlib
import os
import time

from benchmarks import servers
from celeriac import Budget, Celeriac

app = Celeriac()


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


@app.tool(approval=True)
def gated(value: int) -> int:
    return value


agent = app.agent("echoer", tools=[echo])
leaf = app.agent("leaf", tools=[gated])
branch = app.agent("branch", tools=[leaf])
scaler = app.agent(
    "scaler",
    tools=[echo, nap, work, text, gated, branch],
    budget=Budget(turns=1_000_000, tokens=1e12),
)


def worker(folder, *flags):
    return servers.python(folder, "celeriac", "worker", "-A", "benchmarks.systems.ours:app", *flags)


@contextlib.contextmanager
def serve(folder):
    with servers.redis(folder, "always") as os.environ["CELERIAC_URL"], worker(folder):
        yield lambda prompts: [run.result() for run in [agent.start(prompt) for prompt in prompts]]
