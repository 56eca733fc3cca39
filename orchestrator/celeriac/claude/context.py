"""The part of a run's log that Claude is sent. The log is never changed; the memo says how to read it."""

import base64
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.claude.reply import THINKING, Block, open_server_calls
from celeriac_workers.text import dump, shorten
from celeriac_workers.tools.media import count_pages

_FILES = ("image", "document", "container_upload", "search_result", "tool_reference")
_LEFT_OUT = {"type": "text", "text": "[An attachment was left out here, because the API refused it.]"}
_CLIPPED_TO = 2000
_CLIPPED = "\n[The rest did not fit into the conversation. If it is a tool's result, use read_result.]"
_SUMMARY = "The conversation so far was replaced by this summary of it.\n\n"


class Memo(msgspec.Struct, omit_defaults=True, frozen=True):
    """What one turn leaves for the next. A place is a position in the log."""

    context_at: int
    """The place at which the context starts."""
    context_bytes: int = 0
    tokens: int = 0
    summaries: tuple[int, ...] = ()
    """The places of summaries that we asked for. The last goes first, and the others are left out."""
    summarized: bool = False
    """Compacted on demand. The API takes no such summary together with a compaction threshold."""
    summary_wait: int = 0
    """Turns until we ask again for a summary that did not come."""
    thinking_from: int = 0
    """Thinking before this place is bound to a conversation that has changed since."""
    without_files: tuple[int, ...] = ()
    clipped: tuple[int, ...] = ()
    """The places of messages that the API refused as they were."""
    images: int = 0
    pages: int = 0
    counted_to: int = 0
    hold_inbox: bool = False
    """Claude's turn is still open on the server, so no new message may come in yet."""
    cut_off: bool = False
    """The last reply ended at its cap."""
    pauses: int = 0
    corrections: int = 0
    slow: bool = False
    """A round has outlasted the five-minute cache."""
    container: dict[str, Any] | None = None

    def up_to(self, length: int) -> "Memo":
        """For a log that is cut back to this length."""
        return replace(
            self,
            thinking_from=min(self.thinking_from, length),
            without_files=tuple(place for place in self.without_files if place < length),
            clipped=tuple(place for place in self.clipped if place < length),
        )


class Context:
    def __init__(self, memo: Memo, log: list[bytes]) -> None:
        """`log` is from `memo.context_at` on."""
        self.memo, self.log, self.end = memo, log, memo.context_at + len(log)
        self.places, self.messages = list(range(memo.context_at, self.end)), log
        if memo.summaries or memo.thinking_from > memo.context_at or memo.without_files or memo.clipped:
            self.places = [*memo.summaries[-1:], *(at for at in self.places if at not in memo.summaries)]
            self.messages = list(map(self._as_sent, self.places))

    def _as_sent(self, place: int) -> bytes:
        memo, stored = self.memo, self.log[place - self.memo.context_at]
        if place >= memo.thinking_from and place not in (*memo.summaries, *memo.without_files, *memo.clipped):
            return stored
        message = msgspec.json.decode(stored)
        blocks = message["content"]
        if place in memo.summaries and "signature" not in blocks[0]:  # The API did not write it.
            return user_message([{"type": "text", "text": _SUMMARY + blocks[0]["content"]}])
        if place < memo.thinking_from:
            blocks = [block for block in blocks if block["type"] not in THINKING]
        if place in memo.without_files or place in memo.clipped:
            blocks = [_reduced(block, place in memo.clipped) for block in blocks]
        return dump(message | {"content": blocks})

    def uncounted(self) -> list[bytes]:
        """The messages with attachments that the memo's counts leave out."""
        fresh = self.end - self.memo.counted_to if self.memo.counted_to else len(self.messages)
        newest = self.messages[max(len(self.messages) - fresh, 0) :]
        return [
            message for message in newest if b'"type":"image"' in message or b'"application/pdf"' in message
        ]

    def count(self) -> None:
        """Bring the counts of images and PDF pages up to date. Reading a PDF takes a while."""
        memo = self.memo
        images, pages = (memo.images, memo.pages) if memo.counted_to else (0, 0)
        for message in self.uncounted():
            for block in _files(_content(message)):
                images += block["type"] == "image"
                if block["type"] == "document" and block["source"].get("media_type") == "application/pdf":
                    pages += count_pages(base64.b64decode(block["source"]["data"]))
        self.memo = replace(memo, images=images, pages=pages, counted_to=self.end)

    def cuts(self) -> list[int]:
        """How many messages a summary may replace: a request that Claude answered, with no call open."""
        found: list[int] = []
        blocks: list[Block] = []
        role = ""
        for at, message in enumerate(map(msgspec.json.decode, self.messages)):
            if (role, message["role"]) == ("user", "assistant") and not open_server_calls(blocks):
                found, blocks = [*found, at], []
            role = message["role"]
            blocks += message["content"]
        return [at for at in found if at > 1 or not self.memo.context_at]  # A summary alone gains nothing.

    def after_summary(self, cut: int, signed: bool) -> Memo:
        """The memo once a summary of so many messages is added to the log."""
        memo, start = self.memo, self.places[cut]
        return replace(
            memo,
            context_at=start,
            context_bytes=sum(map(len, self.log[start - memo.context_at :])),
            tokens=0,
            summaries=(*(place for place in memo.summaries if place > start), self.end),
            summarized=signed,
            thinking_from=memo.thinking_from if signed else self.end,
            without_files=tuple(place for place in memo.without_files if place > start),
            clipped=tuple(place for place in memo.clipped if place > start),
            counted_to=0,
        )

    def opening(self) -> str:
        """Its first words: the prompt's, or those of the summary before."""
        first = _content(self.messages[0])
        text = "\n".join(block.get("text") or block.get("content") or "" for block in first[:1])
        return shorten(text.removeprefix(_SUMMARY), 4 * _CLIPPED_TO)

    def with_files(self, suspect: int | None) -> int | None:
        """The message that the API blames if it has attachments, or else the newest that has."""
        order = [
            *([suspect] if suspect is not None and suspect < len(self.places) else ()),
            *range(len(self.places))[::-1],
        ]
        return next((at for at in order if any(_files(_content(self.messages[at])))), None)

    def is_answered(self, at: int) -> bool:
        return any(message.startswith(b'{"role":"assistant"') for message in self.messages[at:])

    def is_from_a_person(self, at: int, text_too: bool = False) -> bool:
        kinds = ("image", "document", "container_upload", *(["text"] if text_too else ()))
        return any(block["type"] in kinds for block in _content(self.messages[at]))


def user_message(blocks: list[Any]) -> bytes:
    return dump({"role": "user", "content": blocks})


def _content(message: bytes) -> list[Block]:
    return list(msgspec.json.decode(message)["content"])


def _files(blocks: list[Block]) -> Iterator[Block]:
    for block in blocks:
        if block["type"] in _FILES:
            yield block
        elif block["type"] == "tool_result" and isinstance(block.get("content"), list):
            yield from _files(block["content"])


def _reduced(block: Block, clip: bool) -> Block:
    def clipped(text: str) -> str:
        return text[:_CLIPPED_TO] + _CLIPPED if clip and len(text) > _CLIPPED_TO else text

    if block["type"] in _FILES:
        return _LEFT_OUT
    if block["type"] == "text":
        return block | {"text": clipped(block["text"])}
    if block["type"] == "tool_result":
        content = block.get("content", "")
        inner = clipped(content) if isinstance(content, str) else [_reduced(one, clip) for one in content]
        return block | {"content": inner}
    return block
