"""A message as the API's stream events, at the pace that its script sets."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from celeriac.testing.script import Block, Error, Reply

Event = dict[str, Any]


async def stream(message: dict[str, Any], reply: Reply, tools: list[Any]) -> AsyncIterator[bytes]:
    if reply.whole:
        yield frame({"type": "message_start", "message": message}) + frame({"type": "message_stop"})
        return
    eager = {tool.get("name") for tool in tools if tool.get("eager_input_streaming")}
    size = reply.delta_size or (20 if reply.seconds else None)
    events = [
        event
        for at, block in enumerate(message["content"])
        for event in _block_events(at, block, size, block.get("name") in eager)
    ]
    stop = {key: message[key] for key in ("stop_reason", "stop_sequence", *reply.stop)}
    empty: Event = (
        message | dict.fromkeys(stop) | {"content": [], "usage": message["usage"] | {"output_tokens": 1}}
    )
    unsent = [frame({"type": "message_start", "message": empty}), frame({"type": "ping"})]
    due, length = time.monotonic(), max(sum(written for written, _ in events), 1)
    for written, event in events:
        due += reply.seconds * written / length
        if due - time.monotonic() > 0.001:
            yield b"".join(unsent)
            unsent.clear()
            await asyncio.sleep(due - time.monotonic())
        unsent.append(frame(event))
    if reply.hold:
        yield b"".join(unsent)
        unsent.clear()
        while not reply.hold():
            await asyncio.sleep(0.01)
    if isinstance(reply.breaks_with, Error):
        unsent.append(frame(reply.breaks_with.body()))
    elif not reply.breaks_with:
        usage = {"output_tokens": message["usage"]["output_tokens"], **reply.usage}
        unsent += [
            frame({"type": "message_delta", "delta": stop, "usage": usage}),
            frame({"type": "message_stop"}),
        ]
    yield b"".join(unsent)


def _block_events(index: int, block: Block, size: int | None, eager: bool) -> Iterator[tuple[int, Event]]:
    """Each event with the characters that are written before it can be sent.

    A `tool_use` may give its `input` as a string, which is then sent as it is, valid or not.
    """

    def deltas(kind: str, field: str, text: str) -> list[tuple[int, Event]]:
        step = size or len(text) or 1
        return [
            (len(piece := text[at : at + step]), {"type": kind, field: piece})
            for at in range(0, len(text), step)
        ]

    pieces: list[tuple[int, Event]] = []
    match block["type"]:
        case "text":
            pieces, block = deltas("text_delta", "text", block["text"]), block | {"text": ""}
        case "thinking":
            pieces = deltas("thinking_delta", "thinking", block["thinking"])
            pieces.append((0, {"type": "signature_delta", "signature": block["signature"]}))
            block = block | {"thinking": "", "signature": ""}
        case "tool_use" | "server_tool_use" | "mcp_tool_use":
            text = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
            pieces, block = deltas("input_json_delta", "partial_json", text), block | {"input": {}}
            if not eager:  # The API holds the input back until it is whole.
                pieces = [(len(text) * (not at), delta) for at, (_, delta) in enumerate(pieces)]
        case "compaction":
            pieces = [(0, {"type": "compaction_delta", "content": block["content"]})]
            block = block | {"content": None}
    yield 0, {"type": "content_block_start", "index": index, "content_block": block}
    for written, delta in pieces:
        yield written, {"type": "content_block_delta", "index": index, "delta": delta}
    yield 0, {"type": "content_block_stop", "index": index}


def frame(event: Event) -> bytes:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
