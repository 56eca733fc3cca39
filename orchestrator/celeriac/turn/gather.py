"""From a round's outcomes to one `tool_result` per `tool_use`, within one size limit.

Small results stay whole. Large ones are cut to a common length, with a reference to the rest. If that
would leave little of each, failures and the first results are listed, and the others are counted.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from celeriac.store.calls import adopt_jobs
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc
from celeriac.turn.plan import Branch, Item, Plan, read_plan
from celeriac.turn.references import reference
from celeriac_workers.text import shorten
from celeriac_workers.tools.media import ALONE, is_only_placeholders

DEFAULT_RESULTS_BYTES = 100_000
MAX_ATTACHED_BYTES = 10_000_000
MAX_ATTACHED_WEIGHT = 20
_NOTE_BYTES = 150  # Cutting less than this saves nothing.
_SHORTEST_CUT = 1000  # Or else the notes would outweigh the data.
_HOW_TO_READ = 'Use read_result with one call\'s ref, or with ref="{}" to list or search them all.'
_encode = msgspec.json.encode


@dataclass(slots=True)
class Outcome:
    job: JobDoc
    head: bytes
    """The stored output's JSON or the error's text: all of it, or at least what can be shown."""
    attached: list[Any] | None = None
    left_out: int = 0


class Gathered(NamedTuple):
    blocks: list[dict[str, Any]]
    whole: dict[int, bytes]
    """By their call's index: the results that may be in the blocks uncut."""


async def gather(
    store: RunStore,
    round_id: str,
    turn: int,
    most_bytes: int,
    plan: bytes,
    docs: Sequence[bytes] = (),
    outputs: Sequence[bytes] = (),
    results_only: bool = False,
) -> Gathered:
    """`docs` and `outputs` are the round's, where the caller has them already. `results_only`: the API
    takes no other block in this message."""
    uses = read_plan(plan)
    jobs = adopt_jobs(round_id, docs) if docs else (await store.calls.whole_round(round_id)).calls
    outcomes = list(map(Outcome, jobs, outputs if docs else await _heads(store, jobs, uses, most_bytes)))
    if any(job.media for job in jobs):
        await _attach(store, outcomes, uses, most_bytes)
    results = iter(fit([use for use in uses if not use.from_code], outcomes, turn, most_bytes))
    blocks, room = [], MAX_ATTACHED_BYTES
    for use in uses:
        if use.from_code and isinstance(use.item, int):
            room -= (job := jobs[use.item]).size
            blocks.append(_for_code(use.id, job, await store.calls.value(job, "out") if room >= 0 else None))
        else:
            blocks.append(next(results))
    whole = {
        at: one.head
        for at, one in enumerate(outcomes)
        if len(one.head) == one.job.size and not one.job.failure
    }
    return Gathered(_set_apart(blocks, results_only), whole)


async def _heads(store: RunStore, jobs: list[JobDoc], uses: Plan, most_bytes: int) -> list[bytes]:
    """As much of each result as may be shown."""
    for_code = {use.item for use in uses if use.from_code}
    share = _fair_share([job.size for job in jobs if job.index not in for_code], most_bytes) + _SHORTEST_CUT
    heads, longest = await store.calls.starts(jobs, "out", share + _NOTE_BYTES), _longest_listed(most_bytes)
    if share < longest:
        sizes = itertools.accumulate(min(job.size, longest) for job in jobs)
        first = [job for job, _ in zip(jobs, itertools.takewhile(most_bytes.__ge__, sizes), strict=False)]
        heads[: len(first)] = await store.calls.starts(first, "out", longest + _NOTE_BYTES)
    return heads


async def _attach(store: RunStore, outcomes: list[Outcome], uses: Plan, text_room: int) -> None:
    room, weight_left = MAX_ATTACHED_BYTES, MAX_ATTACHED_WEIGHT
    for outcome in (outcomes[index] for use in uses if not use.from_code for index in _indexes(use.item)):
        if outcome.job.media:
            outcome.attached, outcome.left_out = [], 1
            if weight_left > 0:
                attachments = msgspec.json.decode(await store.calls.value(outcome.job, "media"))
                for block, weight in attachments:
                    room, weight_left = room - (size := len(_encode(block))), weight_left - weight
                    if room < 0 or weight_left < 0 or (not weight and text_room <= 0):
                        weight_left = 0
                        break
                    text_room -= 0 if weight else size
                    outcome.attached.append(block)
                outcome.left_out = len(attachments) - len(outcome.attached)


def _for_code(use: str, job: JobDoc, output: bytes | None) -> dict[str, Any]:
    """A program reads it and Claude does not, so it goes whole, and as text alone."""
    result = {"type": "tool_result", "tool_use_id": use}
    if output is None:
        too_much = (
            f"The tool did run, but the results of these calls are over {MAX_ATTACHED_BYTES // 10**6} MB."
        )
        return result | {"content": too_much, "is_error": True}
    if job.failure:
        return result | {"content": output.decode(), "is_error": True}
    return result | {"content": msgspec.json.decode(output) if output.startswith(b'"') else output.decode()}


def _set_apart(results: list[dict[str, Any]], results_only: bool) -> list[dict[str, Any]]:
    """The API takes search results and tool references only in a result that holds nothing else."""
    after = []
    for result in results:
        content = result["content"]
        if isinstance(content, list) and len({block["type"] for block in content}) > 1:
            after += [] if results_only else [block for block in content if block["type"] == "search_result"]
            result["content"] = [
                {"type": "text", "text": _encode(block).decode()} if block["type"] in ALONE else block
                for block in content
                if results_only or block["type"] != "search_result"
            ]
    return results + after


def _longest_listed(most_bytes: int) -> int:
    return most_bytes // 5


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
        shortest = min(_SHORTEST_CUT, _longest_listed(most_bytes))
        if size_at(shortest) > most_bytes:
            layout = _digest(plan, outcomes, turn, most_bytes)
        else:
            length = _largest(lambda length: size_at(length) <= most_bytes, high)
            layout = _Layout(outcomes, turn, max(length, shortest))
        texts = layout.texts(plan)
    return [
        layout.tool_result(use.id, use.item, text.decode()) for use, text in zip(plan, texts, strict=True)
    ]


def _digest(plan: Plan, outcomes: list[Outcome], turn: int, most_bytes: int) -> "_Layout":
    """As many items as fit: one of each failure first, then the other failures, then in order."""
    seen: dict[bytes, int] = {}

    def rank(index: int) -> int:
        if not outcomes[index].job.failure:
            return 2
        return 0 if seen.setdefault(outcomes[index].head[:100], index) == index else 1

    longest = _longest_listed(most_bytes)
    loaded = [
        at
        for at, one in enumerate(outcomes)
        if one.job.failure or len(one.head) >= min(one.job.size, longest)
    ]
    order = sorted(loaded, key=rank)

    def listing(count: int) -> _Layout:
        return _Layout(outcomes, turn, longest, set(order[:count]))

    return listing(
        _largest(lambda count: sum(map(len, listing(count).texts(plan))) <= most_bytes, len(order) + 1)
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
    explained: bool = False

    def texts(self, plan: Plan) -> list[bytes]:
        self.explained = False
        return [
            self._native(use.item) if isinstance(use.item, int) else _encode(self._items(use.item))
            for use in plan
        ]

    def tool_result(self, use: str, part: Item, text: str) -> dict[str, Any]:
        result: dict[str, Any] = {"type": "tool_result", "tool_use_id": use, "content": text}
        if isinstance(part, int) and self.outcomes[part].job.failure:
            return result | {"is_error": True}
        attachments = []
        for index in _indexes(part):
            for number, block in enumerate(self.outcomes[index].attached or (), 1):
                label = {"type": "text", "text": f"{reference(self.turn, index)}, attachment {number}:"}
                attachments += [block] if isinstance(part, int) or block["type"] in ALONE else [label, block]
        if (
            attachments
            and isinstance(part, int)
            and attachments[0]["type"] in ALONE
            and is_only_placeholders(text)
        ):
            return result | {"content": attachments}
        return result | {"content": [{"type": "text", "text": text}, *attachments]} if attachments else result

    def _native(self, index: int) -> bytes:
        if self.listed is not None and index not in self.listed:
            return f"[Not shown: {reference(self.turn, index)}. {self._explain()}]".replace(
                " ]", "]"
            ).encode()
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
        gap: dict[str, Any] = {"not_shown": len(indexes), "failed": failed}
        return gap | {"more": f"{refs}. {note}"} if (note := self._explain()) else gap

    def _explain(self) -> str:
        note, self.explained = "" if self.explained else _HOW_TO_READ.format(reference(self.turn)), True
        return note

    def _shown(self, index: int) -> tuple[Any, str]:
        """The whole JSON or a piece of text, and a note on what is missing."""
        outcome = self.outcomes[index]
        job, head = outcome.job, outcome.head
        length = min(self.length, _SHORTEST_CUT) if job.failure and self.listed is not None else self.length
        if job.size <= min(length + _NOTE_BYTES, len(head)):
            value, note = head.decode() if job.failure else msgspec.Raw(head), ""
        else:
            value = _readable_start(head[:length], is_json=not job.failure)
            note = (
                f'Cut from {job.size} bytes. Go on with read_result(ref="{reference(self.turn, index)}", '
                f"offset={len(value)})."
            )
        for edit in [made.edit for made in job.decisions if made.edit][-1:]:
            note += (
                f" A person changed this call's arguments before it ran, to {shorten(edit, _SHORTEST_CUT)}"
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
