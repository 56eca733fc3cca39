"""An app whose tools and callbacks behave as badly as users' code can."""

import asyncio
import concurrent.futures
import contextvars
import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import anthropic
import pydantic
from celery import signals

from celeriac import Celeriac, Context, sleep
from support.shop import note, task, work

who = contextvars.ContextVar("who", default=None)


def square(number):
    return number * number


class Slow(pydantic.BaseModel):
    text: str

    @pydantic.field_validator("text")
    @classmethod
    def wait(cls, text):
        return work("validator", "go") if "LEDGER" in os.environ else text


def slow_client():
    work("client", "go")
    return anthropic.AsyncAnthropic()


def make(url=None):
    app = Celeriac("shop", url, client=slow_client if os.environ.get("SLOW_CLIENT") else None)
    app.tool(task, name="write")
    app.tool(task, name="slow_key", key=lambda tag: work("key", "go"))
    app.tool(sleep, name="slow_approval", approval=lambda: not work("approval", "go"))

    @app.tool(read_only=True)
    async def blocker() -> str:
        return work("blocker", "go")

    @app.tool(timeout=10)
    async def pay() -> str:
        note("paid")
        return "paid"

    @app.tool(read_only=True)
    async def look(context: Context) -> int:
        note(f"look {context.attempt}")
        await asyncio.sleep(999 if context.attempt == 1 else 0)
        return context.attempt

    @app.tool
    def crunch(how: str) -> int:
        if how in multiprocessing.get_all_start_methods():
            with multiprocessing.get_context(how).Pool(2) as pool:
                return sum(pool.map(square, range(4)))
        if how == "executor":
            with concurrent.futures.ProcessPoolExecutor(2) as pool:
                return sum(pool.map(square, range(4)))
        if how == "subprocess":
            child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
            child.terminate()
            return child.wait()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(999,))
        child.start()
        if how == "terminate":
            child.terminate()
        else:
            note(f"forked {child.pid}")
        child.join()
        return child.exitcode

    @app.tool
    def leak(name: str) -> str | None:
        before = who.get()
        who.set(name)
        return before

    @app.tool
    async def leak_async(name: str) -> str | None:
        return leak(name)

    @app.tool
    def rows(context: Context, count: int) -> None:
        for row in range(count):
            context.progress(f"row {row + 1}")

    @app.tool
    def endless(kind: str) -> object:
        return (
            itertools.count() if kind == "numbers" else itertools.repeat({"text": "x" * 50, "list": [1, 2]})
        )

    inner = app.agent("inner", tools=["write"])

    @app.tool
    def ask(prompt: str) -> str:
        return inner.start(prompt).result()

    @app.tool
    async def ask_async(prompt: str) -> str:
        return await (await inner.astart(prompt)).aresult()

    if os.environ.get("SLOW_SIGNAL"):
        once = iter(["go"])
        signals.task_postrun.connect(lambda **_: work("signal", next(once, None)), weak=False)

    tools = [name for name in app.registry.toolbox.tools if name != "read_result"]
    return SimpleNamespace(
        app=app, clerk=app.agent("clerk", tools=tools), strict=app.agent("strict", output=Slow)
    )


app = make().app
