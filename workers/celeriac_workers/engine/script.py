"""The Lua script: its assembly from files, and how ops and answers travel."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

_LUA = Path(__file__).parent / "lua"
_ENGINE = ["prelude", "jobs", "rounds", "limits", "claim", "settle", "rescue", "arrive", "broker"]


class Script:
    def __init__(self, hooks_and_ops: Iterable[Path]) -> None:
        files = [*(_LUA / f"{name}.lua" for name in _ENGINE), *hooks_and_ops, _LUA / "main.lua"]
        body = "\n".join(file.read_text(encoding="utf-8") for file in files)
        # Work under way goes on when Redis is full. Only ops that bring new work are refused.
        self.sources = {False: f"#!lua flags=allow-oom\n{body}", True: f"#!lua\n{body}"}
        self.digests = {new: hashlib.sha1(text.encode()).hexdigest() for new, text in self.sources.items()}


class Answer(NamedTuple):
    value: dict[str, Any]
    blobs: list[bytes]

    @property
    def refused(self) -> str | None:
        return self.value.get("refused")


def pack(op: str, args: Any, blobs: Sequence[bytes] = ()) -> list[Any]:
    return [op, msgspec.json.encode(args), len(blobs), *blobs]


def unpack(answer: list[bytes]) -> Answer:
    return Answer(msgspec.json.decode(answer[0]), answer[1:])
