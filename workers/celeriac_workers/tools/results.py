"""From whatever a tool returns to strict JSON and attachments, with no digits lost."""

import base64
import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import msgspec
import pydantic
import pydantic_core

from celeriac_workers.text import repair
from celeriac_workers.tools import media

MAX_RESULT_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 100
MAX_VALUES = 5_000_000
_LONGEST_INTEGER = 10**4000  # Python refuses to read much longer ones back.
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

    if type(value) is list and value and all(is_text(b) or media.embedded_bytes(b) for b in value):
        return "\n".join(str(b["text"] if is_text(b) else walk.plain(b, 0)) for b in value)
    return value


class _Walk:
    def __init__(self) -> None:
        self.attachments: list[media.Attachment] = []
        self._size = self._values = self._attached = (
            0  # So that an endless or exponential value is refused early.
        )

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
        if kind is not dict and isinstance(value, Iterator):
            return self._items(value, depth + 1)
        if kind is dict and "source" not in value:
            return self._object(value, depth + 1)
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
        if isinstance(value, Mapping):
            data = media.embedded_bytes(value)
            return self._object(value, depth) if data is None else self._attach(data)
        if isinstance(value, media.File):
            return self._attach(value.read())
        if isinstance(value, bytes | bytearray | memoryview):
            return self._bytes(bytes(value), depth)
        if any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__):
            return self._attach(media.as_bytes(value.convert("RGBA"), "PNG"))
        return self.plain(_simpler(value), depth)

    def _bytes(self, data: bytes, depth: int) -> Any:
        if media.looks_like_media(data):
            return self._attach(data)
        try:
            return self.plain(data.decode(), depth)
        except UnicodeDecodeError:
            return self.plain({"base64": base64.b64encode(data).decode()}, depth)

    def _attach(self, data: bytes) -> str:
        prepared = media.prepare(data)
        if isinstance(prepared, str):
            return repair(prepared)
        self.attachments.append(prepared)
        self._attached += len(prepared.block["source"]["data"])
        if self._attached > MAX_RESULT_BYTES:
            raise ValueError(_TOO_LARGE)
        return f"[{prepared.block['type']}: attachment {len(self.attachments)}]"


def _simpler(value: Any) -> Any:
    """One step towards JSON's own types."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, PurePath | Fraction):
        return str(value)
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # A data frame iterates over its names only.
        return value.to_dict("records") if hasattr(value, "iloc") else value.to_dicts()
    if hasattr(value, "tolist"):  # NumPy. Times and long doubles would lose their unit or their digits.
        inexact = getattr(getattr(value, "dtype", None), "char", "") in ("M", "m", "g", "G")
        return (value.astype(str) if inexact else value).tolist()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # Database rows.
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    if hasattr(value, "__len__") and hasattr(value, "__iter__"):
        return iter(value)
    if isinstance(value, float):
        return float(value)
    try:
        return pydantic_core.to_jsonable_python(value)
    except pydantic_core.PydanticSerializationError:
        raise ValueError(f"a {type(value).__name__} has no JSON form; return plain data") from None
