"""A reply's blocks as the API's stream events."""

import json
from collections.abc import Iterator
from typing import Any

from celeriac.testing.script import Block

Event = dict[str, Any]


def block_events(index: int, block: Block, size: int | None, eager: bool) -> Iterator[tuple[int, Event]]:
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
        case "tool_use" | "server_tool_use":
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
