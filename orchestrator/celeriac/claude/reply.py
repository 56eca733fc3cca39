"""One reply, built from its stream in linear time. Blocks are kept exactly as they were sent."""

import itertools
from typing import Any

from celeriac_workers.text import STRICT_JSON, dump, repair

Block = dict[str, Any]
THINKING = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def open_server_calls(blocks: list[Block]) -> set[str]:
    answered = {block.get("tool_use_id") for block in blocks}
    return {block["id"] for block in blocks if block.get("type") in _SERVER_CALLS} - answered


def is_from_code(use: Block) -> bool:
    """Made by a program in the API's code execution tool, which waits for the result."""
    return bool((use.get("caller") or {}).get("type", "direct") != "direct")


class Reply:
    def __init__(self) -> None:
        self.model = ""
        self.request_id: str | None = None
        self.usage: dict[str, Any] = {}
        self.stop: dict[str, Any] = {}
        """The fields of `message_delta`: stop_reason, stop_details, container."""
        self.blocks: list[Block] = []
        """All that came, also what `kept` leaves out."""
        self.pieces: list[str] = []
        """What has arrived of the open block's text, thinking or input."""
        self.is_open = False
        self.malformed = False
        self.news: list[dict[str, Any]] = []
        """Events for watchers, since they were last taken. The `text` of one is a list of pieces."""
        self.streamed: dict[str, list[str]] = {"text": [], "thinking": []}
        """All that the news have said."""
        self._unannounced: Block | None = None
        self._field = ""

    @property
    def stop_reason(self) -> str | None:
        return self.stop.get("stop_reason")

    def feed(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add(event["delta"])
            case "content_block_start":
                self._begin(event["content_block"])
                self.is_open = True
            case "content_block_stop" if event.get("incomplete"):
                self.blocks.pop()
                self.pieces, self.is_open = [], False
            case "content_block_stop":
                self._close()
            case "message_start":
                message = event["message"]
                self.model, self.usage = message.get("model", ""), message.get("usage") or {}
                self.stop = {key: message.get(key) for key in ("stop_reason", "stop_details", "container")}
                for block in message.get("content") or ():  # As when a program goes on to its next calls.
                    self._begin(block)
            case "message_delta":
                self._close()
                self.stop |= {key: value for key, value in event["delta"].items() if value is not None}
                self.usage |= {
                    key: value for key, value in (event.get("usage") or {}).items() if value is not None
                }

    def _begin(self, block: Block) -> None:
        self._close()
        self.blocks.append(block)
        if block.get("type") == "text":
            self._say("text", block.get("text", ""))
            self.news += ({"type": "citation", "citation": one} for one in block.get("citations") or ())
        elif block.get("type") == "thinking":
            self._say("thinking", block.get("thinking", ""))
        elif block.get("type") in _SERVER_CALLS:
            self._unannounced = block
        elif use := block.get("tool_use_id"):
            name = next((one["name"] for one in self.blocks if one.get("id") == use), None)
            name = name or block["type"].removesuffix("_tool_result")
            self.news.append({"type": "server_tool", "call_id": use, "name": name, "done": True})
        elif block.get("type") == "fallback":
            self.model, self.malformed = block["to"]["model"], False

    def _say(self, kind: str, text: str) -> None:
        self.streamed[kind].append(text)
        if text and self.news and self.news[-1]["type"] == kind:
            self.news[-1]["text"].append(text)
        elif text:
            self.news.append({"type": kind, "text": [text]})

    def take_news(self) -> list[str]:
        news, self.news = self.news, []
        return [dump(one | {"text": "".join(one["text"])} if "text" in one else one).decode() for one in news]

    def _add(self, delta: dict[str, Any]) -> None:
        if field := _PIECES.get(delta["type"]):
            self._field = field
            self.pieces.append(delta[field])
            if field != "partial_json":
                self._say(field, delta[field])
        elif delta["type"] == "citations_delta":
            self.blocks[-1]["citations"] = [*(self.blocks[-1].get("citations") or ()), delta["citation"]]
            self.news.append({"type": "citation", "citation": delta["citation"]})
        else:  # A signature, a summary, or something newer: its fields are the block's.
            self.blocks[-1] |= {key: value for key, value in delta.items() if key != "type"}

    def _close(self) -> None:
        text, self.pieces, self.is_open = "".join(self.pieces), [], False
        if text and self._field == "partial_json":
            try:
                self.blocks[-1]["input"] = STRICT_JSON.decode(text)
            except (ValueError, RecursionError):
                self.malformed = True
        elif text:
            self.blocks[-1][self._field] = self.blocks[-1].get(self._field, "") + text
        if use := self._unannounced:
            self._unannounced, about = None, {"name": use["name"], "arguments": use.get("input")}
            self.news.append({"type": "server_tool", "call_id": use["id"], **about})

    @property
    def kept(self) -> list[Block]:
        """Of a model that declined and handed over, only its text and its finished server calls count."""
        handover = max(
            (at for at, block in enumerate(self.blocks) if block.get("type") == "fallback"), default=0
        )
        if not handover:
            return self.blocks
        before, dropped = self.blocks[:handover], (*THINKING, "connector_text", "tool_use")
        unfinished = open_server_calls(before)
        return [
            *(
                block
                for block in before
                if block.get("type") not in dropped and block.get("id") not in unfinished
            ),
            *self.blocks[handover:],
        ]

    def of_type(self, kind: str) -> list[Block]:
        return [block for block in self.kept if block.get("type") == kind]

    @property
    def has_summary(self) -> bool:
        return any(block.get("content") for block in self.of_type("compaction"))

    @property
    def keeps_turn_open(self) -> bool:
        """The server has more to do before a person may speak."""
        if self.stop_reason != "tool_use":
            return self.stop_reason == "pause_turn"
        return bool(open_server_calls(self.kept)) or any(map(is_from_code, self.of_type("tool_use")))

    @property
    def text(self) -> str:
        return repair("".join(block["text"] for block in self.of_type("text")))

    @property
    def answer(self) -> str:
        """The text after the last use of a tool. What comes before is said along the way."""
        spoken = ("text", "fallback", *THINKING)
        last = list(itertools.takewhile(lambda block: block.get("type") in spoken, reversed(self.kept)))
        return repair("".join(block["text"] for block in reversed(last) if block["type"] == "text"))

    def message(self) -> bytes:
        """As stored and replayed: without what the API refuses to take back. Empty if nothing is left."""
        content = [block for block in self.kept if block.get("type") != "text" or block["text"].strip()]
        if self.stop_reason == "max_tokens":  # Its calls may be cut short, and will get no results.
            unfinished = open_server_calls(content)
            content = [b for b in content if b.get("type") != "tool_use" and b.get("id") not in unfinished]
        while content and content[-1].get("type") in THINKING:
            content.pop()
        return dump({"role": "assistant", "content": content}) if content else b""
