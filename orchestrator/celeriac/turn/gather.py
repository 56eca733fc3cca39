"""From a round's outcomes to one `tool_result` per `tool_use`, within one size limit.

Small results stay whole. Large ones are cut to a common length, with a reference to the rest. If
even that is too much, failures and the first results are listed, and the others are counted.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from celeriac.store.calls import adopt_jobs
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc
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
    job: JobDoc
    head: bytes
    """The stored output's JSON or the error's text: all of it, or at least what can be shown."""
    attached: list[Any] | None = None
    left_out: int = 0


async def gather(
    store: RunStore,
    round_id: str,
    turn: int,
    most_bytes: int,
    plan: bytes,
    docs: Sequence[bytes] = (),
    outputs: Sequence[bytes] = (),
) -> list[dict[str, Any]]:
    """`docs` and `outputs` are the round's, where the caller has them already."""
    if docs:
        jobs = adopt_jobs(round_id, docs)
    else:
        jobs = (await store.calls.whole_round(round_id)).calls
        outputs = await store.calls.starts(
            jobs, "out", _fair_share([job.size for job in jobs], most_bytes) + 1000
        )
    outcomes = list(map(Outcome, jobs, outputs))
    room, weight_left = MAX_ATTACHED_BYTES, MAX_ATTACHED_WEIGHT
    for outcome in outcomes:
        if outcome.job.media:
            outcome.attached, outcome.left_out = [], 1
            if weight_left > 0:
                attachments = msgspec.json.decode(await store.calls.value(outcome.job, "media"))
                for block, weight in attachments:
                    room, weight_left = room - len(block["source"]["data"]), weight_left - weight
                    if room < 0 or weight_left < 0:
                        weight_left = 0
                        break
                    outcome.attached.append(block)
                outcome.left_out = len(attachments) - len(outcome.attached)
    return fit(read_plan(plan), outcomes, turn, most_bytes)


def _fair_share(sizes: list[int], most_bytes: int) -> int:
    """The most that can be shown of any result, so a round of huge ones costs no more to load than
    small ones."""
    share = most_bytes
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        share = most_bytes // left
        if size > share:
            break
        most_bytes -= size
    return share


def fit(plan: Plan, outcomes: list[Outcome], turn: int, most_bytes: int) -> list[dict[str, Any]]:
    def size_at(length: int) -> int:
        return sum(map(len, _Layout(outcomes, turn, length).texts(plan)))

    high = max((len(outcome.head) for outcome in outcomes), default=0)
    layout = _Layout(outcomes, turn, high)
    texts = layout.texts(plan)
    if sum(map(len, texts)) > most_bytes:
        if size_at(0) > most_bytes:
            layout = _digest(plan, outcomes, turn, most_bytes)
        else:
            layout = _Layout(outcomes, turn, _largest(lambda length: size_at(length) <= most_bytes, high))
        texts = layout.texts(plan)
    return [
        layout.tool_result(use, part, text.decode()) for (use, part), text in zip(plan, texts, strict=True)
    ]


def _digest(plan: Plan, outcomes: list[Outcome], turn: int, most_bytes: int) -> "_Layout":
    """As many items as fit: one of each failure first, then the other failures, then in order."""
    seen: dict[bytes, int] = {}

    def rank(index: int) -> int:
        if not outcomes[index].job.failure:
            return 2
        return 0 if seen.setdefault(outcomes[index].head[:100], index) == index else 1

    order = sorted(range(len(outcomes)), key=rank)

    def listing(count: int) -> _Layout:
        return _Layout(outcomes, turn, 0, set(order[:count]))

    return listing(
        _largest(lambda count: sum(map(len, listing(count).texts(plan))) <= most_bytes, len(order))
    )


def _largest(fits: Callable[[int], bool], high: int) -> int:
    """The largest number below `high` that fits, to within 2%."""
    low = 0
    while high - low > max(high // 50, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _indexes(part: Item) -> Iterator[int]:
    if isinstance(part, int):
        yield part
    else:
        for item in part.items:
            yield from _indexes(item)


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
        for index in _indexes(part):
            for number, block in enumerate(self.outcomes[index].attached or (), 1):
                label = {"type": "text", "text": f"{reference(self.turn, index)}, attachment {number}:"}
                attachments += [block] if isinstance(part, int) else [label, block]
        return result | {"content": [{"type": "text", "text": text}, *attachments]} if attachments else result

    def _native(self, index: int) -> bytes:
        if self.listed is not None and index not in self.listed:
            return f'[Too much to show. Use read_result(ref="{reference(self.turn, index)}").]'.encode()
        value, note = self._shown(index)
        if isinstance(value, msgspec.Raw):
            raw = bytes(value)
            value = msgspec.json.decode(raw) if raw.startswith(b'"') else raw.decode()
        return (f"{value}\n[{note}]" if note else value if value.strip() else "(no output)").encode()

    def _items(self, branch: Branch) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        skipped: list[int] = []
        for position, part in enumerate(branch.items):
            if self.listed is not None and self.listed.isdisjoint(indexes := list(_indexes(part))):
                skipped += indexes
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

    def _fields(self, index: int) -> dict[str, Any]:
        outcome = self.outcomes[index]
        value, note = self._shown(index)
        fields = {"error" if outcome.job.failure else "output": value}
        if note:
            fields["more"] = note
        if outcome.attached:
            fields["ref"] = reference(self.turn, index)
        return fields

    def _gap(self, indexes: list[int]) -> dict[str, Any]:
        failed = sum(bool(self.outcomes[index].job.failure) for index in indexes)
        refs = f"{reference(self.turn, indexes[0])} to {reference(self.turn, indexes[-1])}"
        return {
            "not_shown": len(indexes),
            "failed": failed,
            "more": f"read_result: {refs}, or {reference(self.turn)} for all",
        }

    def _shown(self, index: int) -> tuple[Any, str]:
        """The whole JSON or a piece of text, and a note on what is missing."""
        outcome = self.outcomes[index]
        job, head = outcome.job, outcome.head
        length = max(self.length, _SHORTEST_ERROR) if job.failure else self.length
        if job.size <= min(length + _NOTE_BYTES, len(head)):
            value, note = head.decode() if job.failure else msgspec.Raw(head), ""
        else:
            value = _readable_start(head[:length], is_json=not job.failure)
            note = (
                f'Cut from {job.size} bytes. Go on with read_result(ref="{reference(self.turn, index)}", '
                f"offset={len(value)})."
            )
        if outcome.left_out:
            first = len(outcome.attached or ()) + 1
            note += (
                f" Attachments from {first} on did not fit: "
                f'read_result(ref="{reference(self.turn, index)}", attachment={first}).'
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
