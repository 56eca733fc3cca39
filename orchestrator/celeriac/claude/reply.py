"""One reply, built from its stream in linear time. Blocks are kept exactly as they were sent."""

import json
from typing import Any, NoReturn

import msgspec

from celeriac_workers.text import repair

Block = dict[str, Any]
_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def dump(value: Any) -> bytes:
    """JSON that the API will take back, even if a model wrote half a surrogate pair."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return repair(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


class Reply:
    def __init__(self) -> None:
        self.model = ""
        self.usage: dict[str, Any] = {}
        self.stop: dict[str, Any] = {}
        """The fields of `message_delta`: stop_reason, stop_details, container."""
        self.blocks: list[Block] = []
        self.pieces: list[str] = []
        """What has arrived of the open block's text, thinking or input."""
        self.is_open = False
        self.malformed = False
        self.unreported_text: list[str] = []
        self._field = ""

    @property
    def stop_reason(self) -> str | None:
        return self.stop.get("stop_reason")

    def feed(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add(event["delta"])
            case "content_block_start":
                self._close()
                self.blocks.append(event["content_block"])
                self.is_open = True
                if self.blocks[-1].get("type") == "text":
                    self.unreported_text.append(self.blocks[-1].get("text", ""))
            case "content_block_stop" if event.get("incomplete"):
                self.blocks.pop()
                self.pieces, self.is_open = [], False
            case "content_block_stop":
                self._close()
            case "message_start":
                self.model, self.usage = (
                    event["message"].get("model", ""),
                    event["message"].get("usage") or {},
                )
                self.stop["container"] = event["message"].get("container")
            case "message_delta":
                self._close()
                self.stop |= {key: value for key, value in event["delta"].items() if value is not None}
                self.usage |= {
                    key: value for key, value in (event.get("usage") or {}).items() if value is not None
                }

    def _add(self, delta: dict[str, Any]) -> None:
        if field := _PIECES.get(delta["type"]):
            self._field = field
            self.pieces.append(delta[field])
            if field == "text":
                self.unreported_text.append(delta[field])
        elif delta["type"] == "citations_delta":
            self.blocks[-1]["citations"] = [*(self.blocks[-1].get("citations") or ()), delta["citation"]]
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

    def of_type(self, kind: str) -> list[Block]:
        return [block for block in self.blocks if block.get("type") == kind]

    @property
    def has_summary(self) -> bool:
        return any(block.get("content") for block in self.of_type("compaction"))

    @property
    def has_open_server_call(self) -> bool:
        answered = {block.get("tool_use_id") for block in self.blocks}
        return any(block["id"] not in answered for block in self.of_type("server_tool_use"))

    @property
    def text(self) -> str:
        return repair("".join(block["text"] for block in self.of_type("text")))

    def message(self) -> bytes:
        """As stored and replayed: without what the API refuses to take back. Empty if nothing is left."""
        content = [block for block in self.blocks if block.get("type") != "text" or block["text"].strip()]
        while content and content[-1].get("type") in ("thinking", "redacted_thinking"):
            content.pop()
        return dump({"role": "assistant", "content": content}) if content else b""
