"""Every kind of tool, with every option. Each is named KIND_OPTION, and all take the same arguments."""

import asyncio
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from celeriac import Celeriac, DefinitionError, sleep
from support.shop import note, work

KINDS = ("function", "async", "task", "mcp", "agent", "sleep")
OPTIONS = {
    "description": {"description": "Described."},
    "queue": {"queue": "gpu"},
    "timeout": {"timeout": 1},
    "retries": {"retries": 1},
    "read_only": {"read_only": True},
    "idempotent": {"idempotent": True, "timeout": 1, "retries": 1},
    "approval": {"approval": True},
    "on_lost": {"on_lost": "ask", "timeout": 1},
    "concurrency": {"concurrency": 1},
    "rate": {"rate": "1/s"},
    "per": {"concurrency": 1, "per": "tenant"},
    "key": {"key": lambda: "one"},
    "strict": {"strict": True},
    "defer_loading": {"defer_loading": True},
    "input_examples": {"input_examples": [{"prompt": "x"}]},
    "allowed_callers": {"allowed_callers": ["code_execution_20260120"]},
    "type": {"type": "bash_20250124"},
}


def act(prompt: str) -> str:
    """The prompt is `TAG`, `TAG GATE` to wait for that gate, or `TAG!` to fail the first time."""
    tag, _, gate = prompt.partition(" ")
    if tag.endswith("!") and f"failed {tag}" not in (Path(os.environ["LEDGER"]) / "ledger").read_text():
        note(f"failed {tag}")
        raise OSError("not yet")
    return work(tag, gate or None, 0.1)


async def act_async(prompt: str) -> str:
    return await asyncio.to_thread(act, prompt)


def make(url=None):
    app = Celeriac("shop", url)
    app.tool(act)
    origins = {
        "function": act,
        "async": act_async,
        "sleep": sleep,
        "task": app.celery.task(name="act", shared=False)(act),
    }
    origins |= {
        "agent": app.agent("worker", tools=[act]),
        "safe_agent": app.agent("safe", tools=[app.tool(act, name="look", read_only=True) and "look"]),
    }
    agents, refused = {}, set()
    for kind in KINDS:
        for option, given in OPTIONS.items():
            name = f"{kind}_{option}"
            # Each key is the tool's own, so that the kinds can be tried side by side.
            given = given | {"name": name} | ({"key": lambda name=name: name} if option == "key" else {})
            try:
                if kind == "mcp":
                    tool = app.mcp(os.environ.get("MCP_URL", "http://127.0.0.1:1"), only=["act"], **given)
                else:
                    origin = origins["safe_agent" if name == "agent_idempotent" else kind]
                    tool = app.tool(origin, **given) and name
            except DefinitionError:
                refused.add(name)
            else:
                agents[name] = app.agent(f"with_{name}", tools=[tool])
    return SimpleNamespace(app=app, refused=refused, **agents)


if __name__ == "__main__":
    from mcp.server import MCPServer

    server = MCPServer("kinds")
    server.tool(name="act")(act_async)
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    app = make().app
