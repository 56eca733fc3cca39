"""A run's page."""

from typing import Any

from tornado import web

from celeriac.store.records import Status
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc, RunDoc
from celeriac.views import conversation
from celeriac.views.format import most_telling
from celeriac.web.base import Page
from celeriac.web.pages import actions, calls, cards, replies

_CALLS_PER_PAGE = 25
_FEW_CALLS = 60
_CHILDREN_SHOWN = 200


class RunPage(Page):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        shown = await self.fetch(self._load(self.app.store, run_id))
        self.render(
            "run.html",
            size=_CALLS_PER_PAGE,
            turns_per_page=conversation.TURNS_PER_PAGE,
            parts=replies.parts,
            **shown,
        )

    @web.authenticated
    async def post(self, run_id: str) -> None:
        if self.read_only:
            raise web.HTTPError(403, "Flower is in read-only mode.")
        await self.fetch(actions.act(self, run_id))
        self.set_status(204)

    async def _load(self, store: RunStore, run_id: str) -> dict[str, Any]:
        page = await conversation.load(store, run_id, self.number("turn"))
        listed: dict[int, tuple[int, list[JobDoc]]] = {}
        for turn in page.turns:
            offset = (self.number("offset") or 0) if turn.number == self.number("turn") else 0
            ordered = turn.calls if len(turn.calls) <= _CALLS_PER_PAGE else most_telling(turn.calls)
            listed[turn.number] = (offset, ordered[offset : offset + _CALLS_PER_PAGE])
        rows, open_rows = [call for _, some in listed.values() for call in some], self.listed_in("X-Open")
        opened = rows if len(rows) <= _FEW_CALLS else [call for call in rows if call.id in open_rows]
        shown_cards, more_cards = await cards.load(store, page, self.listed_in("X-Cards"))
        is_streaming = page.run.status == Status.RUNNING and page.newest_calls is not None
        return {
            "page": page,
            "run": page.run,
            "listed": listed,
            "previews": await calls.previews(store, rows, opened),
            "cards": shown_cards,
            "more_cards": more_cards,
            "family": await _family(store, run_id),
            "children": (await store.runs.count_children([run_id]))[0],
            "streaming": await conversation.streaming_text(store, run_id) if is_streaming else "",
        }


async def _family(
    store: RunStore, run_id: str, depth: int = 0, room: int = _CHILDREN_SHOWN
) -> list[tuple[int, RunDoc]]:
    """Sub-agents in the order of a tree, each with its depth."""
    found: list[tuple[int, RunDoc]] = []
    children = await store.runs.children(run_id, newest=room)
    sizes = await store.runs.count_children([child.id for child in children])
    for child, size in zip(children, sizes, strict=True):
        found.append((depth, child))
        if size and len(found) < room:
            found += await _family(store, child.id, depth + 1, room - len(found))
    return found[:room]
