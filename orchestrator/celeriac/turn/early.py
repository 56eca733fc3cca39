"""Starting read-only calls while the reply that names them is still being written."""

import re
from collections.abc import Iterator
from typing import Any

from celeriac.claude.reply import Reply
from celeriac.turn.plan import BATCH_TOOL, MAX_NESTING, Planner, TooLarge
from celeriac_workers.engine.schema import Member
from celeriac_workers.text import STRICT_JSON

_BATCH_OPENS = re.compile(r'\s*\{\s*"invocations"\s*:\s*\[')
_NESTED_OPENS = re.compile(rf'\{{\s*"name"\s*:\s*"{BATCH_TOOL}"\s*,\s*"arguments"\s*:{_BATCH_OPENS.pattern}')
_NESTED_CLOSES = re.compile(r"\]\s*\}\s*\}")
_SEPARATOR = re.compile(r"[\s,]*")


class BatchScanner:
    """Yields each invocation of a `batch_tool` input as soon as its own JSON is complete.

    It only guesses, and may stop early. What counts is the plan made from the finished reply.
    """

    def __init__(self) -> None:
        self._unread = ""
        self._depth = 0

    def feed(self, text: str) -> Iterator[tuple[Any, int]]:
        text, at = self._unread + text, 0
        while True:
            at = _SEPARATOR.match(text, at).end()  # type: ignore[union-attr]
            opens = _NESTED_OPENS if self._depth else _BATCH_OPENS
            if self._depth < MAX_NESTING and (found := opens.match(text, at)):
                at, self._depth = found.end(), self._depth + 1
            elif self._depth > 1 and (found := _NESTED_CLOSES.match(text, at)):
                at, self._depth = found.end(), self._depth - 1
            elif self._depth and text[at : at + 1] in ("{", '"'):
                try:
                    invocation, at = STRICT_JSON.raw_decode(text, at)
                except (ValueError, RecursionError):
                    break
                yield invocation, self._depth
            else:
                break
        self._unread = text[at:]


class EarlyStart:
    def __init__(self, reply: Reply, planner: Planner) -> None:
        self._started: list[tuple[Member, bytes]] = []
        self._reply, self._planner = reply, planner
        self._block = self._piece = self._checked = 0
        self._scanner, self._block_starts_at = BatchScanner(), 0
        self._over = False

    async def newly_ready(self) -> list[tuple[Member, bytes]]:
        """Calls that are complete by now, safe to start, and not yet handed out."""
        try:
            if not self._over:
                await self._read_on()
        except TooLarge:
            self._over = True
        ready = []
        for member in [] if self._over else self._planner.members[self._checked :]:
            self._checked += 1
            if not member.read_only and not member.invalid:
                self._over = True  # What follows a write may be meant to see it.
                break
            if (
                member.read_only
                and not (member.needs_approval or member.delegates)
                and not any(limit.is_key for limit in member.limits)
            ):
                ready.append((member, self._planner.inputs[self._checked - 1]))
        self._started += ready
        return ready

    def agrees_with(self, final: Planner) -> bool:
        """Whether every call that was started is in the final plan, at the same place."""
        return all(
            member.index is not None
            and member.index < len(final.members)
            and (final.members[member.index].name, final.inputs[member.index]) == (member.name, encoded)
            for member, encoded in self._started
        )

    async def _read_on(self) -> None:
        reply, planner = self._reply, self._planner
        while self._block < len(reply.blocks) and not reply.malformed:
            block = reply.blocks[self._block]
            is_call = block.get("type") == "tool_use"
            if block.get("type") == "fallback":  # The calls so far were those of a model that declined.
                self._over = True
                return
            if reply.is_open and self._block == len(reply.blocks) - 1:
                if is_call and block.get("name") == BATCH_TOOL:
                    text, self._piece = "".join(reply.pieces[self._piece :]), len(reply.pieces)
                    for invocation, depth in self._scanner.feed(text):
                        await planner.add_invocation(invocation, depth)
                return
            if is_call:  # Whole now: plan it properly, over what was guessed.
                del planner.members[self._block_starts_at :], planner.inputs[self._block_starts_at :]
                await planner.add_tool_use(block)
            self._block, self._piece = self._block + 1, 0
            self._scanner, self._block_starts_at = BatchScanner(), len(planner.members)
