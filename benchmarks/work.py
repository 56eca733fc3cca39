"""The work that every system does, and the scripted model that sets it, served by `-m ... PORT`."""

import functools
import json
import sys
import threading
from typing import Any

import msgspec

from benchmarks import refunds
from celeriac.claude import reply as replies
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


PROGRAM = "Refund every late order."


def prompt(turns: int, calls: int, tool: str = "echo", arguments: Any = None, **reply: Any) -> str:
    return json.dumps({"turns": turns, "calls": calls, "tool": tool, "arguments": arguments, "reply": reply})


def script(transcript: Transcript) -> Reply:
    if transcript.prompt == PROGRAM:
        if not transcript.turn:
            return Reply(call("run_code", code=refunds.CODE))
        return Reply("done" if transcript.results == [refunds.LATE] else f"wrong: {transcript.results}")
    work = json.loads(transcript.prompt)
    has_batches = any(tool["name"] == "batch_tool" for tool in transcript.body["tools"])
    if transcript.turn and not has_batches:
        if transcript.results != list(range(work["calls"])):
            return Reply("wrong results")
    elif transcript.turn and not work["arguments"]:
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
    return Reply(batch(*calls) if has_batches else list(calls), **work["reply"])


# The steps of the loop that the peers share.


def opening(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


@functools.cache
def async_client() -> Any:
    import anthropic

    return anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient())


def _raw(stream: Any, messages: list[Any]) -> dict[str, Any]:
    """As Celeriac uses the SDK: bytes go out, and plain events come back."""
    body = msgspec.json.encode(REQUEST | {"messages": messages, "stream": True})
    return {"content": body, "cast_to": object, "stream": True, "stream_cls": stream[object]}


def ask(client: Any, messages: list[Any]) -> list[Any]:
    from anthropic import Stream

    reply = replies.Reply()
    with client.post("/v1/messages", **_raw(Stream, messages)) as events:
        for event in events:
            reply.feed(event)
    return reply.blocks


async def ask_async(client: Any, messages: list[Any]) -> list[Any]:
    from anthropic import AsyncStream

    reply = replies.Reply()
    async with await client.post("/v1/messages", **_raw(AsyncStream, messages)) as events:
        async for event in events:
            reply.feed(event)
    return reply.blocks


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
