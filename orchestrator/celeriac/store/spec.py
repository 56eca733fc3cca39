"""The part of an agent that is frozen when a run starts. Runs with the same spec share one copy."""

import hashlib
from typing import Any

import msgspec

from celeriac_workers.tools.tool import Rules


class Library(msgspec.Struct, frozen=True):
    """The tools as a program sees them."""

    functions: dict[str, str]
    """A name in Python -> the tool's."""
    stubs: str


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    system: list[dict[str, Any]] | None
    tools: list[dict[str, Any]]
    rules: dict[str, Rules]
    """For a tool that the worker taking the turn does not have. Otherwise its own rules apply."""
    shown: dict[str, list[str]]
    """Each tool's arguments that may appear in task events."""
    slow: bool
    """Its rounds are likely to outlast the five-minute cache."""
    unsafe: bool
    """It, or a sub-agent, has a tool that must not be repeated."""
    library: Library | None = None


def digest_of(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:32]


read_spec = msgspec.json.Decoder(Spec).decode
