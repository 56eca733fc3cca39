"""The app that most tests run. Tools write to a ledger, so tests can count what really happened."""

import asyncio
import ctypes
import os
import signal
import time
from datetime import date
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import celery
import pydantic

from celeriac import Budget, Celeriac, Context, ToolError, run_code, sleep
from support import values


def note(entry):
    with open(Path(os.environ["LEDGER"]) / "ledger", "a") as ledger:
        ledger.write(f"{entry}\n")


def is_open(gate):
    return (Path(os.environ["LEDGER"]) / f"gate-{gate}").exists()


def work(tag, gate=None, seconds=0):
    note(f"start {tag}")
    time.sleep(seconds)
    while gate and not is_open(gate):
        time.sleep(0.01)
    note(f"end {tag}")
    return tag


def task(tag: str, gate: str | None = None, seconds: float = 0) -> str:
    """Note the start, wait for the gate to open, and note the end."""
    return work(tag, gate, seconds)


class Report(pydantic.BaseModel):
    title: str
    score: int = pydantic.Field(ge=0, le=10)

    @pydantic.field_validator("title")
    @classmethod
    def look_up(cls, title):
        return {"A": "A"}[title]


class Order(pydantic.BaseModel):
    id: int
    late: bool


def orders(customer: int) -> list[Order]:
    return [Order(id=customer * 10 + n, late=n == 0) for n in range(3)]


class Credentials(pydantic.BaseModel):
    password: pydantic.SecretStr


def make(name="shop", url=None, **options):
    app = Celeriac(name, url, **options)
    variants = {
        "write": {},
        "read": {"read_only": True},
        "upsert": {"idempotent": True},
        "gated": {"approval": True},
        "gated_read": {"approval": True, "read_only": True},
        "ask": {"on_lost": "ask"},
        "pay": {"approval": True, "on_lost": "ask", "timeout": 3},
        "gated_keyed": {"approval": True, "key": lambda tag: tag[0]},
        "slow_write": {"timeout": 0.5, "retries": 2},
        "slow_read": {"timeout": 0.5, "retries": 1, "read_only": True},
        "on_gpu": {"queue": "gpu", "read_only": True},
        "two_at_once": {"concurrency": 2},
        "one_at_once": {"concurrency": 1, "timeout": 1},
        "per_tenant": {"concurrency": 1, "per": "tenant"},
        "three_a_second": {"rate": "3/s"},
        "keyed": {"key": lambda tag: tag[0], "read_only": True},
    }
    for tool_name, tool_options in variants.items():
        if tool_name not in os.environ.get("SHOP_REMOVES", "").split():
            app.tool(task, name=tool_name, **tool_options)

    @app.tool(read_only=True)
    def echo(value: object = None) -> object:
        return value

    @app.tool(read_only=True)
    async def nap(seconds: float, tag: str = "") -> int:
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            note(f"cancelled {tag}")
            raise
        return os.getpid()

    @app.tool
    def typed(
        numbers: list[int], text: str = "", day: date | None = None, unit: Literal["a", "b"] = "a"
    ) -> list:
        """Say what arrived.

        Args:
            numbers: Some numbers.
        """
        return [numbers, text, type(day).__name__, unit]

    @app.tool
    def fail(message: str = "boom") -> None:
        raise KeyError(message)

    @app.tool
    def refuse() -> None:
        raise ToolError("Out of stock.")

    @app.tool(retries=2)
    def flaky(context: Context, succeed_on: int) -> list:
        note(f"flaky {context.call_id}")
        if context.attempt < succeed_on:
            raise ConnectionError("not yet")
        return [context.attempt, context.call_id]

    @app.tool
    def whoami(context: Context) -> dict:
        request = celery.current_task.request
        found = {
            "run": context.run_id,
            "call": context.call_id,
            "attempt": context.attempt,
            "data": context.data,
        }
        return found | {
            "group": request.group,
            "chord": request.chord["task"],
            "task": request.id,
            "has_key": "ANTHROPIC_API_KEY" in os.environ,
        }

    @app.tool(read_only=True)
    def odd(name: str) -> object:
        return values.ODD[name]()

    @app.tool(read_only=True)
    def big(size: int, fill: str = "x") -> str:
        return fill * size + "NEEDLE"

    @app.tool(idempotent=True)
    def poison() -> None:
        note("poison")
        os.kill(os.getpid(), signal.SIGKILL)

    @app.tool
    def hog(seconds: int) -> str:
        note("hog")
        ctypes.PyDLL(None).sleep(seconds)  # Holds the GIL.
        return "done"

    @app.tool
    def attentive(context: Context, tag: str) -> None:
        context.progress("half way")
        note(f"start {tag}")
        context.wait_cancelled()
        note(f"told {tag}")

    @app.tool(approval=lambda amount: amount > 100)
    def refund(amount: int) -> str:
        return f"refunded {amount}"

    @app.tool
    def webhook(context: Context, deadline: float | None = None) -> str:
        return context.defer(deadline)

    @app.tool
    async def escape(how: Literal["exit", "base"]) -> None:
        async def child():
            raise SystemExit(2) if how == "exit" else BaseException("odd")

        await asyncio.gather(child())

    @app.tool
    def login(user: str, password: pydantic.SecretStr, spare: Credentials | None = None) -> str:
        return f"result-secret-{len(password.get_secret_value())}"

    if os.environ.get("SHOP_VERSION") == "2":
        app.tool(task, name="newer")
        if os.environ.get("SHOP_KEYS"):
            app.tool(task, name="newer_keyed", key=lambda tag: tag[0])
        app.agent("newcomer")

    app.celery.task(name="chore", shared=False)(work)
    app.celery.task(name="early", shared=False, acks_late=False)(work)

    @app.celery.task(name="notice", shared=False)
    def notice(run_id, status):
        note(f"notice {run_id} {status}")

    left_out = ["read_result", "per_tenant", *os.environ.get("SHOP_WITHDRAWS", "").split()]
    tools = [name for name in app.registry.toolbox.tools if name not in left_out] + [sleep]
    helper = app.agent("helper", tools=tools, system="Help the lead. " * 200)
    app.tool(helper, name="keyed_helper", key=lambda prompt: prompt[-1])
    app.tool(helper)
    nested = helper
    for depth in range(9):
        nested = app.agent(f"level{depth}", tools=[nested])
    server_tools = [{"type": "code_execution_20260521", "name": "code_execution"}]
    return SimpleNamespace(
        app=app,
        clerk=app.agent("clerk", tools=[*tools, "helper", "keyed_helper"], system="Run the shop."),
        landlord=app.agent("landlord", tools=[app.agent("lodger", tools=["per_tenant"]), "per_tenant"]),
        reader=app.agent("reader", tools=["read", echo, big]),
        elder=app.agent("elder", tools=[echo, big], model="claude-haiku-4-5"),
        thrifty=app.agent("thrifty", tools=[echo, helper], budget=Budget(turns=3)),
        cheap=app.agent("cheap", tools=[echo], budget=Budget(usd=0.001)),
        reporter=app.agent("reporter", output=Report),
        noisy=app.agent("noisy", tools=["gated"], notify=notice.s()),
        coder=app.agent("coder", tools=[echo, *server_tools], max_tokens=1000, metadata={"user_id": "u1"}),
        nested=nested,
        programmer=app.agent("programmer", tools=[run_code, *tools, "helper", orders]),
    )


app = make(
    os.environ.get("SHOP_NAME", "shop"),
    retention=float(os.environ.get("SHOP_RETENTION", 0)) or None,
    history_after=0 if os.environ.get("CELERIAC_HISTORY") else None,
).app
