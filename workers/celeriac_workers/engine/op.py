"""How an op is declared: one typed function, whose name in Lua is `file.function`.

Arguments go by name. Those typed `bytes` or `list[bytes]` travel beside the JSON and not in it, and
so do such fields of the answer. None is left out, so Lua sees nil.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import msgspec

from celeriac_workers.errors import CeleriacError

P = ParamSpec("P")
T = TypeVar("T")
MOST_BLOBS = 500
"""In one list. It keeps an op within a step."""
_BLOB_TYPES = (bytes, bytes | None, list[bytes])
_encode = msgspec.json.Encoder().encode


class Refused(CeleriacError):
    """The op does not apply, for a reason that its declaration names."""

    def __init__(self, why: str, detail: str = "") -> None:
        super().__init__(why, detail)
        self.why, self.detail = why, detail


class Op(Generic[T]):
    """An op with its arguments, ready to be sent."""

    __slots__ = ("blobs", "decode", "name", "new_work", "request", "size")

    def __init__(
        self, name: str, request: bytes, blobs: list[bytes], decode: Callable[[Any], T], new_work: bool
    ) -> None:
        self.name, self.request, self.blobs, self.decode, self.new_work = (
            name,
            request,
            blobs,
            decode,
            new_work,
        )
        self.size = len(request) + sum(map(len, blobs))


def with_blobs(decode: Callable[[Any], T], encoded: Any, names: Any, blobs: Iterator[bytes]) -> T:
    """Decode an answer, and fill in the fields that came as blobs. `names` holds pairs of name and count."""
    if not names:
        return decode(encoded)
    named = [
        (name, next(blobs) if count < 0 else list(itertools.islice(blobs, count)))
        for name, count in zip(names[::2], names[1::2], strict=True)
    ]
    value = decode(encoded)
    for name, blob in named:
        setattr(value, name, blob)
    return value


def op(name: str, *, new_work: bool = False) -> Callable[[Callable[P, T]], Callable[P, Op[T]]]:
    """`new_work` is refused when Redis is full, while work under way goes on."""

    def declare(signature: Callable[P, T]) -> Callable[P, Op[T]]:
        hints = dict(signature.__annotations__)
        decode = msgspec.json.Decoder(hints.pop("return")).decode
        blob_names = [argument for argument, hint in hints.items() if hint in _BLOB_TYPES]
        defaults = {
            key: value for key, value in (signature.__kwdefaults__ or {}).items() if value is not None
        }

        @functools.wraps(signature)
        def make(*_: P.args, **given: P.kwargs) -> Op[T]:
            arguments = defaults | {key: value for key, value in given.items() if value is not None}
            names: list[str | int] = []
            blobs: list[bytes] = []
            for argument in blob_names:
                value: Any = arguments.pop(argument, None)
                if type(value) is list:
                    names += (argument, len(value))
                    blobs += value
                elif value is not None:
                    names += (argument, -1)
                    blobs.append(value)
            return Op(name, _encode((name, arguments, names)), blobs, decode, new_work)

        make.__dict__["lua_name"] = name
        return make

    return declare
