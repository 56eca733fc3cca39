"""From a round's outcomes to one `tool_result` per `tool_use`, within one size budget.

Small results stay whole. Large ones are cut to a common length, with a reference to the rest. If
even that is too much, failures and the first results are listed, and the others are counted.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from celeriac.store.records import JobRecord, read_job
from celeriac.store.run_store import RunStore
from celeriac.turn.plan import Branch, Item, Plan, read_plan
from celeriac.turn.references import reference

DEFAULT_RESULTS_BYTES = 100_000
MAX_ATTACHED_BYTES = 10_000_000
MAX_ATTACHED_WEIGHT = 20
_NOTE_BYTES = 150  # Cutting less than this saves nothing.
_SHORTEST_ERROR = 300
_encode = msgspec.json.encode


@dataclass(slots=True)
class Outcome:
    job: JobRecord
    head: bytes
    """The stored output's JSON or the error's text: all of it, or at least what can be shown."""
    attached: list[Any] | None = None
    left_out: int = 0


async def gather(
    store: RunStore, round_id: str, turn: int, budget: int, blobs: list[bytes]
) -> list[dict[str, Any]]:
    """`blobs` are as `runs.attach_outcomes` lays them out."""
    outcomes = [Outcome(read_job(doc), head) for doc, head in zip(blobs[1::2], blobs[2::2], strict=True)]
    room, weight_left = MAX_ATTACHED_BYTES, MAX_ATTACHED_WEIGHT
    for slot, outcome in enumerate(outcomes):
        if outcome.job.media:
            outcome.attached, outcome.left_out = [], 1
            if weight_left > 0:
                [[stored]] = await store.job_data([f"{round_id}-{slot}"], "media")
                attachments = msgspec.json.decode(stored)
                for block, weight in attachments:
                    room, weight_left = room - len(block["source"]["data"]), weight_left - weight
                    if room < 0 or weight_left < 0:
                        weight_left = 0
                        break
                    outcome.attached.append(block)
                outcome.left_out = len(attachments) - len(outcome.attached)
    return fit(read_plan(blobs[0]), outcomes, turn, budget)


def fit(plan: Plan, outcomes: list[Outcome], turn: int, budget: int) -> list[dict[str, Any]]:
    def size_at(length: int) -> int:
        return sum(map(len, _Layout(outcomes, turn, length).texts(plan)))

    high = max((len(outcome.head) for outcome in outcomes), default=0)
    layout = _Layout(outcomes, turn, high)
    texts = layout.texts(plan)
    if sum(map(len, texts)) > budget:
        if size_at(0) > budget:
            layout = _digest(plan, outcomes, turn, budget)
        else:
            layout = _Layout(outcomes, turn, _largest(lambda length: size_at(length) <= budget, high))
        texts = layout.texts(plan)
    return [
        layout.tool_result(use, part, text.decode()) for (use, part), text in zip(plan, texts, strict=True)
    ]


def _digest(plan: Plan, outcomes: list[Outcome], turn: int, budget: int) -> "_Layout":
    """As many items as fit: one of each failure first, then the other failures, then in order."""
    seen: dict[bytes, int] = {}

    def rank(slot: int) -> int:
        if not outcomes[slot].job.failure:
            return 2
        return 0 if seen.setdefault(outcomes[slot].head[:100], slot) == slot else 1

    order = sorted(range(len(outcomes)), key=rank)

    def listing(count: int) -> _Layout:
        return _Layout(outcomes, turn, 0, set(order[:count]))

    return listing(_largest(lambda count: sum(map(len, listing(count).texts(plan))) <= budget, len(order)))


def _largest(fits: Callable[[int], bool], high: int) -> int:
    """The largest number below `high` that fits, to within 2%."""
    low = 0
    while high - low > max(high // 50, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _slots(part: Item) -> Iterator[int]:
    if isinstance(part, int):
        yield part
    else:
        for item in part.items:
            yield from _slots(item)


@dataclass
class _Layout:
    outcomes: list[Outcome]
    turn: int
    length: int
    """Where a long result is cut, in bytes."""
    listed: set[int] | None = None
    """The calls to show, if not all."""

    def texts(self, plan: Plan) -> list[bytes]:
        return [
            self._native(part) if isinstance(part, int) else _encode(self._items(part)) for _, part in plan
        ]

    def tool_result(self, use: str, part: Item, text: str) -> dict[str, Any]:
        result: dict[str, Any] = {"type": "tool_result", "tool_use_id": use, "content": text}
        if isinstance(part, int) and self.outcomes[part].job.failure:
            return result | {"is_error": True}
        attachments = []
        for slot in _slots(part):
            for number, block in enumerate(self.outcomes[slot].attached or (), 1):
                label = {"type": "text", "text": f"{reference(self.turn, slot)}, attachment {number}:"}
                attachments += [block] if isinstance(part, int) else [label, block]
        return result | {"content": [{"type": "text", "text": text}, *attachments]} if attachments else result

    def _native(self, slot: int) -> bytes:
        if self.listed is not None and slot not in self.listed:
            return f'[Too much to show. Use read_result(ref="{reference(self.turn, slot)}").]'.encode()
        value, note = self._shown(slot)
        if isinstance(value, msgspec.Raw):
            raw = bytes(value)
            value = msgspec.json.decode(raw) if raw.startswith(b'"') else raw.decode()
        return (f"{value}\n[{note}]" if note else value if value.strip() else "(no output)").encode()

    def _items(self, branch: Branch) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        skipped: list[int] = []
        for position, part in enumerate(branch.items):
            if self.listed is not None and self.listed.isdisjoint(slots := list(_slots(part))):
                skipped += slots
                continue
            if skipped:
                items.append(self._gap(skipped))
                skipped = []
            item: dict[str, Any] = {
                "tool_name": self.outcomes[part].job.name if isinstance(part, int) else part.name
            }
            if self.listed is not None:
                item["index"] = position
            if branch.values is not None:
                item["value"] = branch.values[position]
            items.append(
                item | (self._fields(part) if isinstance(part, int) else {"output": self._items(part)})
            )
        return [*items, self._gap(skipped)] if skipped else items

    def _fields(self, slot: int) -> dict[str, Any]:
        outcome = self.outcomes[slot]
        value, note = self._shown(slot)
        fields = {"error" if outcome.job.failure else "output": value}
        if note:
            fields["more"] = note
        if outcome.attached:
            fields["ref"] = reference(self.turn, slot)
        return fields

    def _gap(self, slots: list[int]) -> dict[str, Any]:
        failed = sum(bool(self.outcomes[slot].job.failure) for slot in slots)
        refs = f"{reference(self.turn, slots[0])} to {reference(self.turn, slots[-1])}"
        return {
            "not_shown": len(slots),
            "failed": failed,
            "more": f"read_result: {refs}, or {reference(self.turn)} for all",
        }

    def _shown(self, slot: int) -> tuple[Any, str]:
        """The whole JSON or a piece of text, and a note on what is missing."""
        outcome = self.outcomes[slot]
        job, head = outcome.job, outcome.head
        length = max(self.length, _SHORTEST_ERROR) if job.failure else self.length
        if job.size <= min(length + _NOTE_BYTES, len(head)):
            value, note = head.decode() if job.failure else msgspec.Raw(head), ""
        else:
            value = _readable_start(head[:length], is_json=not job.failure)
            note = (
                f'Cut from {job.size} bytes. Go on with read_result(ref="{reference(self.turn, slot)}", '
                f"offset={len(value)})."
            )
        if outcome.left_out:
            first = len(outcome.attached or ()) + 1
            note += (
                f" Attachments from {first} on did not fit: "
                f'read_result(ref="{reference(self.turn, slot)}", attachment={first}).'
            )
        return value, note.strip()


def _readable_start(head: bytes, is_json: bool) -> str:
    """The start of the text that `read_result` pages: a string as itself, anything else as JSON."""
    text = head.decode(errors="ignore")
    if is_json and text.startswith('"'):
        for end in range(len(text), 0, -1):  # The cut may fall inside an escape.
            with contextlib.suppress(msgspec.DecodeError):
                return str(msgspec.json.decode(text[:end] + '"'))
    return text
