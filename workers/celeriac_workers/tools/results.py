"""From whatever a tool returns to strict JSON and attachments, with no digits lost."""

import base64
import itertools
import math
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any

import msgspec

from celeriac_workers.text import repair
from celeriac_workers.tools import media, values

MAX_RESULT_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 100
MAX_VALUES = 5_000_000
_LONGEST_INTEGER = 10**4000  # Python refuses to read much longer ones back.
_LONGEST_DOCUMENT = 50_000
_TOO_LARGE = f"it is over the limit of {MAX_RESULT_BYTES >> 20} MB; return less, or a path to it"


def encode(value: Any) -> tuple[bytes, bytes]:
    """The JSON, and the JSON of its attachments if there are any. Raises if there is no faithful form."""
    walk = _Walk()
    output = msgspec.json.encode(walk.plain(_join_content_blocks(value, walk), 0))
    attachments = msgspec.json.encode(walk.attachments) if walk.attachments else b""
    if len(output) + len(attachments) > MAX_RESULT_BYTES:
        raise ValueError(_TOO_LARGE)
    return output, attachments


def _join_content_blocks(value: Any, walk: "_Walk") -> Any:
    """Tools written for the SDK return lists of API content blocks; those read as one text."""

    def is_text(block: Any) -> bool:
        return isinstance(block, dict) and block.keys() == {"type", "text"} and block["type"] == "text"

    if type(value) is list and value and all(is_text(b) or media.is_block(b) for b in value):
        return "\n".join(str(b["text"] if is_text(b) else walk.plain(b, 0)) for b in value)
    return value


class _Walk:
    def __init__(self) -> None:
        self.attachments: list[media.Attachment] = []
        # Counted, so that an endless or exponential value is refused early.
        self._size = self._values = self._attached = 0

    def plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._size += len(value) if kind is str else 2
        self._values += 1
        if self._size > MAX_RESULT_BYTES:
            raise ValueError(_TOO_LARGE)
        if self._values > MAX_VALUES:
            raise ValueError(
                f"it holds over {MAX_VALUES:,} values, or has no end; return less, or a path to it"
            )
        if kind is int and abs(value) >= _LONGEST_INTEGER:
            raise ValueError("it holds an integer of over 4,000 digits; return that as text")
        if kind is str:
            return repair(value)
        if kind is int or kind is bool or value is None:
            return value
        if kind is float:
            return (
                value if math.isfinite(value) else str(value).replace("nan", "NaN").replace("inf", "Infinity")
            )
        if depth > MAX_DEPTH:
            raise ValueError(f"it refers to itself, or nests more than {MAX_DEPTH} levels deep")
        if kind is list or kind is tuple:
            return [self.plain(item, depth + 1) for item in value]
        if kind is dict:
            is_block = "type" in value and media.is_block(value)
            return self._block(value, depth + 1) if is_block else self._object(value, depth + 1)
        if kind is GeneratorType:
            return self._items(value, depth + 1)
        return self._other(value, depth + 1)

    def _items(self, items: Iterator[Any], depth: int) -> msgspec.Raw:
        """Encoded as they come, since as objects they would take many times the limit."""
        encoded = bytearray()
        while True:
            before = self._size
            if not (some := [self.plain(item, depth) for item in itertools.islice(items, 1000)]):
                return msgspec.Raw(b"[%b]" % bytes(encoded[:-1]))
            encoded += (part := msgspec.json.encode(some)[1:-1]) + b","
            self._size = before + len(part)

    def _object(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        plain = {}
        for key, item in value.items():
            name = self.plain(key, depth)
            plain[name if type(name) is str else msgspec.json.encode(name).decode()] = self.plain(item, depth)
        if len(plain) < len(value):
            raise ValueError("two keys of one mapping are the same once they are written as text")
        return plain

    def _other(self, value: Any, depth: int) -> Any:
        if isinstance(value, media.File):
            data = value.read()
            if media.looks_like_media(data):
                return self._attach(data)
            document = media.text_document(data, value.name)
            is_short = len(data) <= _LONGEST_DOCUMENT  # A longer one can be cut, paged and searched as text.
            return self._add(document) if is_short else self.plain(document.block["source"]["data"], depth)
        if isinstance(value, bytes | bytearray | memoryview):
            return self._bytes(bytes(value), depth)
        if values.is_a(value, "PIL.Image", "Image"):
            return self._attach(media.as_bytes(media.in_colour(value), "PNG"))
        simpler = values.simpler(
            value, lambda inner: msgspec.json.decode(msgspec.json.encode(self.plain(inner, depth)))
        )
        return self.plain(simpler, depth)

    def _block(self, block: dict[str, Any], depth: int) -> Any:
        about = {key: item for key, item in block.items() if key != "cache_control" and item is not None}
        if (data := media.embedded_bytes(block)) is not None:
            return self._attach(data, about)
        plain = msgspec.json.decode(
            msgspec.json.encode({key: self._part(item, depth) for key, item in about.items()})
        )
        is_remote = isinstance(plain.get("source"), dict) and plain["source"]["type"] in ("url", "file")
        return self._add(media.Attachment(plain, int(is_remote)))

    def _part(self, value: Any, depth: int) -> Any:
        """Of a block, in which further blocks stay where they are."""
        if isinstance(value, dict):
            return {key: self._part(item, depth + 1) for key, item in value.items()}
        return (
            [self._part(item, depth + 1) for item in value]
            if isinstance(value, list)
            else self.plain(value, depth)
        )

    def _bytes(self, data: bytes, depth: int) -> Any:
        if media.looks_like_media(data):
            return self._attach(data)
        try:
            return self.plain(data.decode(), depth)
        except UnicodeDecodeError:
            return self.plain({"base64": base64.b64encode(data).decode()}, depth)

    def _attach(self, data: bytes, given: dict[str, Any] | None = None) -> str:
        try:
            prepared = media.prepare(data, given)
        except media.Unreadable as error:
            return f"[Left out: {error}.]"
        return repair(prepared) if isinstance(prepared, str) else self._add(prepared)

    def _add(self, attachment: media.Attachment) -> str:
        self.attachments.append(attachment)
        self._attached += len(msgspec.json.encode(attachment.block))
        if self._attached > MAX_RESULT_BYTES:
            raise ValueError(_TOO_LARGE)
        return media.placeholder(attachment.block, len(self.attachments))
