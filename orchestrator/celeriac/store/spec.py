"""The part of an agent that is frozen when a run starts."""

import hashlib
from typing import Any

import msgspec

from celeriac_workers.engine.jobs import Member


class Spec(msgspec.Struct, frozen=True):
    system: list[dict[str, Any]] | None
    tools: list[dict[str, Any]]
    rules: dict[str, Member]
    """For a tool that the worker taking the turn does not have. Otherwise its own rules apply."""
    shown: dict[str, list[str]]
    """Each tool's arguments that may appear in task events."""
    slow: bool
    """Its rounds are likely to outlast the five-minute cache."""
    unsafe: bool
    """It, or a sub-agent, has a tool that must not be repeated."""


def freeze(spec: Spec) -> tuple[str, bytes]:
    """Runs with the same spec share one copy, under its digest."""
    encoded = msgspec.json.encode(spec)
    return hashlib.sha256(encoded).hexdigest()[:32], encoded


read_spec = msgspec.json.Decoder(Spec).decode
