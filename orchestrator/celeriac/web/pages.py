"""The list of runs, a run's page with its buttons, and the whole of a call's data."""

import json
from typing import Any
from urllib.parse import urlencode

from tornado import web

from celeriac import inputs
from celeriac.errors import InvalidInput, NotFound
from celeriac.store.budgets import Budget
from celeriac.store.calls import Value
from celeriac.store.records import Status, read_status
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc, RunDoc
from celeriac.views import conversation
from celeriac.views.format import most_telling
from celeriac.web.base import Page

_RUNS_PER_PAGE = 50
_CALLS_PER_PAGE = 25
_CHILDREN_SHOWN = 200
_INLINE = 20_000


class RunList(Page):
    @web.authenticated
    async def get(self) -> None:
        store, offset = self.app.store, self.number("offset") or 0
        filters = {name: self.text(name) for name in ("status", "agent", "id")}

        async def load() -> tuple[list[RunDoc], int]:
            if filters["id"]:
                found = await store.runs.many(await store.runs.ids_from(filters["id"], _RUNS_PER_PAGE))
                return found, len(found)
            return await store.runs.listing(
                filters["agent"], filters["status"] and read_status(filters["status"]), offset, _RUNS_PER_PAGE
            )

        def link(**changes: Any) -> str:
            return "?" + urlencode({name: value for name, value in (filters | changes).items() if value})

        runs, total = await self.fetch(load())
        self.render(
            "runs.html",
            runs=runs,
            total=total,
            offset=offset,
            size=_RUNS_PER_PAGE,
            filters=filters,
            link=link,
            statuses=list(Status),
            now=store.now,
        )


class RunPage(Page):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        self.render("run.html", size=_CALLS_PER_PAGE, **await self.fetch(self._load(self.app.store, run_id)))

    async def _load(self, store: RunStore, run_id: str) -> dict[str, Any]:
        page = await conversation.load(store, run_id, self.number("turn"))
        shown: dict[int, tuple[int, list[JobDoc]]] = {}
        for turn in page.turns:
            offset = (self.number("offset") or 0) if turn.number == self.number("turn") else 0
            calls = turn.calls if len(turn.calls) <= _CALLS_PER_PAGE else most_telling(turn.calls)
            shown[turn.number] = (offset, calls[offset : offset + _CALLS_PER_PAGE])
        return {
            "page": page,
            "shown": shown,
            "data": await _previews(store, [call for _, calls in shown.values() for call in calls]),
            "pending": await store.approvals.pending(run_id, jobs=page.newest_calls)
            if page.run.status != Status.DONE
            else [],
            "family": await _family(store, run_id),
            "streaming": await conversation.streaming_text(store, run_id)
            if page.run.status == Status.RUNNING
            else "",
            "pretty": _pretty,
        }

    @web.authenticated
    async def post(self, run_id: str) -> None:
        if self.read_only:
            raise web.HTTPError(403, "Flower is in read-only mode.")
        await self.fetch(self._act(self.app.store, run_id, self.user))
        self.set_status(204)

    async def _act(self, store: RunStore, run_id: str, user: str) -> None:
        call, text = self.text("call"), self.text("text").replace("\r\n", "\n")
        match self.text("action"):
            case "approved":
                await store.approvals.decide(run_id, call, "approved", user)
            case "cancelled":
                await store.approvals.decide(run_id, call, "cancelled", user)
            case "denied":
                await store.approvals.decide(run_id, call, "denied", user, text)
            case "completed":
                await store.approvals.decide(
                    run_id, call, "completed", user, None, inputs.encode_value(text, "The value")
                )
            case "send":
                await store.runs.send(run_id, inputs.to_blocks(text))
            case "cancel":
                await store.runs.cancel(run_id)
            case "resume":
                await store.budgets.resume(
                    run_id,
                    Budget(**{name: self._limit(name) for name in ("usd", "tokens", "turns")}),
                )
            case unknown:
                raise InvalidInput(f"There is no action {unknown!r}.")

    def _limit(self, name: str) -> float | None:
        try:
            return float(self.text(name)) if self.text(name) else None
        except ValueError:
            raise InvalidInput(f"The budget in {name} must be a number.") from None


class CallData(Page):
    @web.authenticated
    async def get(self, call_id: str, field: Value) -> None:
        async def load() -> bytes:
            job = await self.app.store.calls.job(call_id)
            stored = job and await self.app.store.calls.value(job, field)
            if not stored:
                raise NotFound("That call has no such data.")
            return stored

        stored = await self.fetch(load())
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(_pretty(stored) if len(stored) < 1_000_000 else stored)


def _pretty(stored: Any) -> str:
    try:
        value = json.loads(stored) if isinstance(stored, bytes) else stored
    except (ValueError, RecursionError):
        return str(stored.decode())
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


async def _previews(store: RunStore, calls: list[JobDoc]) -> dict[str, dict[str, str | None]]:
    """For each call, the data that it has. None stands for what is too large for the page."""
    previews: dict[str, dict[str, str | None]] = {call.id: {} for call in calls}
    for value in ("in", "out", "traceback"):
        for call, start in zip(calls, await store.calls.starts(calls, value, _INLINE + 1), strict=True):
            if start:
                previews[call.id][value] = _pretty(start) if len(start) <= _INLINE else None
    return previews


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
