"""Giving a map its prompts in slices, so that the caller holds only one slice at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from celeriac import prompting
from celeriac.claude.context import user_message
from celeriac.errors import InvalidInput
from celeriac.store.budgets import DEFAULT_BUDGET
from celeriac.store.maps import PROMPTS_AT_ONCE, other_items
from celeriac.store.records import Items
from celeriac.store.run_store import RunStore
from celeriac.store.runs import Start
from celeriac.store.schema import Feed
from celeriac_workers.loops import engine_loop

MAX_ITEMS = 1_000_000
PRIORITY_BELOW = 10
CONCURRENCY, ECONOMY_CONCURRENCY = 100, 10_000
_BUDGET_PER_ITEM = {"turns": 20, "tokens": 500_000}
_SLICE_BYTES = 1_000_000


class Slice(NamedTuple):
    at: int
    prompts: list[bytes]
    before: str
    after: str
    last: bool


def submit(
    store: RunStore,
    run_id: str,
    start_with: Callable[[str], Start],
    prompts: Iterable[prompting.Prompt],
    concurrency: int | None,
    budgets: tuple[dict[str, float], dict[str, float]],
) -> None:
    """`start_with` takes a preview. `budgets` are those of each item, and of the whole."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InvalidInput(
            f"map() takes a list or another iterable of prompts, not {type(prompts).__name__}."
        )
    if concurrency is not None and not (isinstance(concurrency, int) and 0 < concurrency <= 100_000):
        raise InvalidInput(f"concurrency={concurrency!r} cannot hold. Give a whole number from 1 to 100,000.")
    known = None
    for part in _slices(run_id, prompts):
        if known is None:
            start = start_with(part.prompts[0].partition(b"\n")[0].decode() if part.prompts else "")
            _make_map(start, concurrency, part.before, *budgets)
            engine_loop.wait(store.start(start))
            known = engine_loop.wait(store.runs.get(run_id))
        assert known.items and known.feed
        end = part.at + len(part.prompts)
        # Slices fall alike each time, so what is stored ends where one of them does.
        if part.at < known.items.total < end or (
            end == known.items.total and part.after != known.feed.digest
        ):
            raise other_items(run_id)
        if end > known.items.total or (part.last and not (known.items.complete and end == known.items.total)):
            engine_loop.wait(store.maps.add(run_id, *part))


def _make_map(
    start: Start, concurrency: int | None, digest: str, each: dict[str, float], whole: dict[str, float]
) -> None:
    run = start.run
    run.budget, run.items = DEFAULT_BUDGET.limits() | whole, Items(total=0, started=0, counts={})
    run.feed = Feed(
        concurrency=concurrency or (ECONOMY_CONCURRENCY if run.config.economy else CONCURRENCY),
        budget=DEFAULT_BUDGET.limits() | each,
        grows={name: each.get(name, more) for name, more in _BUDGET_PER_ITEM.items() if name not in whole},
        digest=digest,
        ended_since=0,
    )


def _slices(run_id: str, prompts: Iterable[prompting.Prompt]) -> Iterator[Slice]:
    some: list[bytes] = []
    at, size, digest = 0, 0, hashlib.sha256()
    before = digest.hexdigest()
    for index, prompt in enumerate(prompts):
        if len(some) == PROMPTS_AT_ONCE or size > _SLICE_BYTES:
            yield Slice(at, some, before, digest.hexdigest(), last=False)
            at, some, size, before = index, [], 0, digest.hexdigest()
        try:
            if index == MAX_ITEMS:
                raise InvalidInput(f"A map takes up to {MAX_ITEMS:,} items. Split them over several.")
            blocks = prompting.to_blocks(prompt)
        except InvalidInput as error:
            kept = f" The first {at:,} items go on. To finish, give all again with id={run_id!r}."
            raise InvalidInput(f"Item {index:,}: {error}{kept * bool(at)}") from None
        some.append(prompting.preview(blocks).encode() + b"\n" + user_message(blocks))
        size += len(some[-1])
        digest.update(some[-1])
    yield Slice(at, some, before, digest.hexdigest(), last=True)
