"""A card for each question that a call asks a person.

The browser names the cards that it shows. They keep their places once they are decided, so that no other
card can slide under the pointer.
"""

from dataclasses import dataclass

from celeriac.store.approvals import FOR_A_PERSON
from celeriac.store.records import Decision
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc, RunDoc
from celeriac.views.conversation import Page
from celeriac.views.format import pretty
from celeriac_workers.engine.schema import place_of

MOST_CARDS = 200
_REASONS = (*FOR_A_PERSON, "sleep")
_ARGUMENTS_SHOWN = 5000


@dataclass
class Card:
    why: str
    question: int
    """From 1. A deferred or sleeping call asks none."""
    job: JobDoc
    run: RunDoc
    arguments: str = ""
    is_cut: bool = False

    @property
    def key(self) -> str:
        return f"{self.why}_{self.question}_{self.job.id}"

    @property
    def call(self) -> str:
        return f"{self.job.id}~{self.question}" if self.question else self.job.id

    @property
    def is_open(self) -> bool:
        return self.job.why == self.why and self.question in (0, self.job.question)

    @property
    def decision(self) -> Decision | None:
        return next((made for made in self.job.decisions if (made.question or 0) == self.question), None)


async def load(store: RunStore, page: Page, shown: list[str]) -> tuple[list[Card], int]:
    """And how many more wait, at the least."""
    cards = {card.key: card for card in await _still_shown(store, shown[:MOST_CARDS])}
    waiting = []
    if not page.run.status.has_ended:
        waiting = await store.approvals.waiting(page.run, _REASONS, page.newest_calls, 2 * MOST_CARDS)
    fresh = [
        Card(job.why or "", job.question if job.why in ("approval", "lost") else 0, job, run)
        for run, jobs in waiting
        for job in jobs
    ]
    unseen = [card for card in sorted(fresh, key=lambda card: card.why == "sleep") if card.key not in cards]
    kept = [*cards.values(), *unseen][:MOST_CARDS]
    for card, start in zip(
        kept, await store.calls.starts([c.job for c in kept], "in", _ARGUMENTS_SHOWN + 1), strict=True
    ):
        card.arguments, card.is_cut = pretty(start), len(start) > _ARGUMENTS_SHOWN
    return kept, len(cards) + len(unseen) - len(kept)


async def _still_shown(store: RunStore, keys: list[str]) -> list[Card]:
    named = [key.split("_") for key in keys if key.count("_") == 2]
    jobs = await store.calls.jobs([job for *_, job in named])
    scopes = {
        found.id: found.scope for found in await store.calls.rounds(list({place_of(job)[0] for job in jobs}))
    }
    runs = {run.id: run for run in await store.runs.many(list({*scopes.values()}))}
    return [
        Card(why, int(question), jobs[job], runs[scopes[place_of(job)[0]]])
        for why, question, job in named
        if job in jobs and why in _REASONS and question.isdecimal() and scopes[place_of(job)[0]] in runs
    ]
