"""The work that every system does, and the scripted model that sets it, served by `-m ... PORT`."""

import json
import sys
import threading
from typing import Any

from celeriac.testing import Reply, Transcript, batch, call

REQUEST: dict[str, Any] = {
    "model": "claude-opus-5-6",
    "max_tokens": 32_000,
    "cache_control": {"type": "ephemeral"},
    "tools": [
        {"name": "echo", "input_schema": {"type": "object", "properties": {"value": {"type": "integer"}}}},
        {
            "name": "batch_tool",
            "input_schema": {"type": "object", "properties": {"invocations": {"type": "array"}}},
        },
    ],
}


def prompt(turns: int, calls: int, tool: str = "echo", arguments: Any = None, **reply: Any) -> str:
    return json.dumps({"turns": turns, "calls": calls, "tool": tool, "arguments": arguments, "reply": reply})


def script(transcript: Transcript) -> Reply:
    work = json.loads(transcript.prompt)
    if transcript.turn and not work["arguments"]:
        shown = [
            (item.get("index", at), item)
            for at, item in enumerate(transcript.results[0])
            if "not_shown" not in item
        ]
        if not shown or any(item.get("output") != at for at, item in shown):
            return Reply("wrong results")
    if transcript.turn >= work["turns"]:
        return (
            Reply("done")
            if work["turns"]
            else Reply([{"type": "thinking", "thinking": "word " * 400}, "done"], **work["reply"])
        )
    calls = (call(work["tool"], **work["arguments"] or {"value": n}) for n in range(work["calls"]))
    return Reply(batch(*calls), **work["reply"])


# The steps of the loop that the peers share.


def opening(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def ask(client: Any, messages: list[Any]) -> list[Any]:
    with client.messages.stream(**REQUEST, messages=messages) as stream:
        return stream.get_final_message().to_dict(mode="json")["content"]


async def ask_async(client: Any, messages: list[Any]) -> list[Any]:
    async with client.messages.stream(**REQUEST, messages=messages) as stream:
        return (await stream.get_final_message()).to_dict(mode="json")["content"]


def values(content: list[Any]) -> list[int]:
    """What to echo. Empty if the reply is the answer."""
    return [item["arguments"]["value"] for item in content[-1].get("input", {}).get("invocations", ())]


def results(outputs: list[int]) -> str:
    return json.dumps([{"tool_name": "echo", "output": output} for output in outputs])


def answered(content: list[Any], outputs: list[int]) -> list[Any]:
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": results(outputs)}
    return [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]


if __name__ == "__main__":
    import gc

    from celeriac.testing import ScriptedClaude

    with ScriptedClaude(script, strict=False, keep=0, port=int(sys.argv[1])):
        gc.freeze()
        threading.Event().wait()
