"""An app with hooks, resources, and a key for each tenant."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Iterator
from types import SimpleNamespace

import anthropic
from celery import Celery
from mcp import StdioServerParameters

from celeriac import CallHook, Celeriac, Context, ToolError, TurnHook, sleep
from support.servers import clean_env
from support.shop import note, task


class Pool:
    def __init__(self):
        self.loop = asyncio.get_running_loop()


class Client:
    pass


def make(url=None):
    app = Celeriac("shop", url, client=lambda tenant: anthropic.AsyncAnthropic(api_key=f"key-of-{tenant}"))

    @app.resource
    async def pool() -> AsyncIterator[Pool]:
        note(f"opened pool {os.getpid()}")
        yield Pool()
        note(f"closed pool {os.getpid()}")

    @app.resource
    def client() -> Iterator[Client]:
        note(f"opened client {os.getpid()}")
        yield Client()
        note(f"closed client {os.getpid()}")

    @app.before_call
    def guard(call: CallHook) -> None:
        note(f"before {call.name} for {call.context.tenant} {call.context.data}")
        match call.arguments.get("text"):
            case "forbidden":
                raise ToolError("Not allowed.")
            case "breaks before":
                raise KeyError("s3cret")
            case "loud":
                call.arguments["text"] = "LOUD"

    @app.after_call
    async def redact(call: CallHook) -> None:
        if call.output == "breaks after":
            raise KeyError("s3cret")
        if call.error:
            call.error = call.error.replace("s3cret", "[hidden]")
        elif "s3cret" in str(call.output) or call.name == "sleep":
            call.output = "[hidden]"

    @app.before_turn
    def screen(turn: TurnHook) -> None:
        if "jailbreak" in str(turn.messages[-1]):
            turn.stop("Screened.")

    @app.after_turn
    async def veto(turn: TurnHook) -> None:
        await asyncio.sleep(0)
        if ("look", {"tag": "vetoed"}) in turn.calls:
            turn.stop(f"Vetoed for {turn.context.labels['user']}.")

    def plain(text: str, client: Client) -> str:
        note(f"ran {text}")
        if text == "fails":
            raise OSError("s3cret")
        return text

    async def awaited(text: str, pool: Pool) -> str:
        assert pool.loop is asyncio.get_running_loop()
        return plain(text, None)

    def webhook(context: Context) -> str:
        return context.defer()

    def as_task(text: str, client: Client) -> str:
        return plain(text, client)

    app.tool(task, name="look", read_only=True)
    app.tool(
        task,
        name="theirs",
        key=lambda context: context.data.get("account"),
        approval=lambda context: context.tenant == "wary",
    )
    tools = [
        plain,
        awaited,
        Celery(set_as_current=False).task(as_task, shared=False),
        webhook,
        sleep,
        "look",
        "theirs",
    ]
    served = app.mcp(
        StdioServerParameters(command=sys.executable, args=["-m", "support.mcp_server"], env=clean_env()),
        prefix="mcp_",
    )
    return SimpleNamespace(
        app=app,
        clerk=app.agent("clerk", tools=[*tools, app.agent("helper")]),
        remote=app.agent("remote", tools=[served]),
    )


app = make().app
