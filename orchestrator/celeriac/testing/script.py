"""What a script is made of. A reply is picked from the transcript, so any worker may ask for any turn."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Block = dict[str, Any]


def call(tool: str, /, **arguments: Any) -> Block:
    """One tool call: a `tool_use` block by itself, or an invocation inside `batch`."""
    return {"type": "tool_use", "name": tool, "input": arguments}


def batch(*calls: Any) -> Block:
    """A `batch_tool` call. Anything that `call` or `batch` did not make is sent as it is."""

    def invocation(item: Any) -> Any:
        is_call = isinstance(item, dict) and item.get("type") == "tool_use"
        return {"name": item["name"], "arguments": item["input"]} if is_call else item

    return call("batch_tool", invocations=[invocation(item) for item in calls])


@dataclass
class Error:
    """An HTTP error, or an `error` event if it is a reply's `breaks_with`."""

    status: int = 529
    type: str = "overloaded_error"
    message: str = "Overloaded"
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": self.type, "message": self.message, **details}}


EXPIRED = Error(type="expired")
"""As the reply to a request of a batch: its 24 hours ran out."""


@dataclass
class Reply:
    """A reply with more to it than content. `content` is text, a block, or a list of them."""

    content: Any
    stop_reason: str | None = None
    """By default `tool_use` if there is a call, and `end_turn` if not."""
    stop: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of `message_delta`, such as `container` or `stop_details`."""
    seconds: float = 0
    """How long it takes to write."""
    delta_size: int | None = None
    """Characters per delta. By default each block comes whole, or in 20s if the reply takes time."""
    hold: Callable[[], object] | None = None
    """The stream stays open, short of its stop reason, until this is true."""
    breaks_with: "Error | str | None" = None
    """Instead of the stop reason: an error event, "eof" for a clean end, or "reset" for a cut line."""
    whole: bool = False
    """All of it comes in `message_start`, as when a program goes on to its next calls."""
    usage: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of `usage`, such as `iterations`."""

    def blocks(self) -> list[Block]:
        parts = self.content if isinstance(self.content, list | tuple) else [self.content]
        return [{"type": "text", "text": part} if isinstance(part, str) else dict(part) for part in parts]


@dataclass
class Transcript:
    """One request, as a script sees it."""

    body: dict[str, Any]
    headers: Mapping[str, str]
    prompt: str
    """The text of the run's first message, even after compaction."""
    turn: int
    """How many replies came before this one."""
    attempt: int = 1
    """How often this same conversation has been sent, this time included."""
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.body["messages"])

    @property
    def text(self) -> str:
        """The text of the last message."""
        return text_of(self.messages[-1]["content"])

    @property
    def tool_results(self) -> list[Block]:
        return [block for block in blocks_of(self.messages[-1]["content"]) if block["type"] == "tool_result"]

    @property
    def results(self) -> list[Any]:
        """The text of each `tool_result` of the last message, decoded if it is JSON."""
        firsts = (blocks_of(result.get("content", ""))[0] for result in self.tool_results)
        return [_decoded(first["text"]) if "text" in first else first for first in firsts]

    @property
    def outputs(self) -> list[Any]:
        """Each call's output or error, in order, whether it was made in a batch or by itself."""
        names = {
            b["id"]: b["name"] for m in self.messages[-2:-1] for b in m["content"] if b["type"] == "tool_use"
        }
        outputs = []
        for block, result in zip(self.tool_results, self.results, strict=True):
            batched = names.get(block["tool_use_id"]) == "batch_tool" and not block.get("is_error")
            outputs += [item.get("output", item.get("error")) for item in result] if batched else [result]
        return outputs


Script = Callable[[Transcript], Any] | Sequence[Any]
"""A function that gives the reply, or a list with one reply (or function) per turn."""


def pick(script: Script, transcript: Transcript) -> Reply | Error:
    if callable(script):
        chosen = script(transcript)
    elif isinstance(script, str):
        chosen = script
    elif transcript.turn < len(script):
        chosen = script[transcript.turn]
        chosen = chosen(transcript) if callable(chosen) else chosen
    else:
        raise LookupError(f"it has {len(script)} replies, and reply {transcript.turn + 1} was asked for")
    return chosen if isinstance(chosen, Reply | Error) else Reply(chosen)


def blocks_of(content: Any) -> list[Block]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def text_of(content: Any) -> str:
    return "\n".join(block["text"] for block in blocks_of(content) if block["type"] == "text")


def _decoded(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text
