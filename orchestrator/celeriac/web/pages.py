"""The list of runs, a run's page with its buttons, and the whole of a call's data."""

import json
from typing import Any
from urllib.parse import urlencode

from tornado import web

from celeriac import inputs
from celeriac.errors import InvalidInput, NotFound
from celeriac.runs import control
from celeriac.store.records import Budget, JobRecord, RunRecord, Status, read_status
from celeriac.store.run_store import RunStore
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

        async def load() -> tuple[list[RunRecord], int]:
            if filters["id"]:
                found = await store.runs(await store.ids_from(filters["id"], _RUNS_PER_PAGE))
                return found, len(found)
            return await store.listing(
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
        shown: dict[int, tuple[int, list[JobRecord]]] = {}
        for turn in page.turns:
            offset = (self.number("offset") or 0) if turn.number == self.number("turn") else 0
            calls = turn.calls if len(turn.calls) <= _CALLS_PER_PAGE else most_telling(turn.calls)
            shown[turn.number] = (offset, calls[offset : offset + _CALLS_PER_PAGE])
        return {
            "page": page,
            "shown": shown,
            "data": await _previews(store, [call for _, calls in shown.values() for call in calls]),
            "pending": await control.pending(store, run_id) if page.run.status != Status.DONE else [],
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
            case "approved" | "cancelled" as decision:
                await control.decide(store, run_id, call, decision, user)
            case "denied":
                await control.decide(store, run_id, call, "denied", user, text)
            case "completed":
                await control.decide(
                    store, run_id, call, "completed", user, None, *inputs.encode_value(text, "The value")
                )
            case "send":
                await control.send(store, run_id, inputs.to_blocks(text))
            case "cancel":
                await store.change("cancel", {"id": run_id})
            case "resume":
                await control.resume(
                    store,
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
    async def get(self, call_id: str, field: str) -> None:
        async def load() -> bytes:
            [[stored]] = await self.app.store.job_data([call_id], field)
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


async def _previews(store: RunStore, calls: list[JobRecord]) -> dict[str, dict[str, str | None]]:
    """For each call, the data that it has. None stands for what is too large for the page."""
    small = [call.id for call in calls if call.size <= _INLINE]
    outputs = dict(zip(small, await store.job_data(small, "out"), strict=True))
    previews: dict[str, dict[str, str | None]] = {}
    for call, (given, trace) in zip(
        calls, await store.job_data([c.id for c in calls], "in", "trace"), strict=True
    ):
        fields = {"in": given, "out": outputs[call.id][0] if call.id in outputs else None, "trace": trace}
        previews[call.id] = {
            name: _pretty(v) if v and len(v) <= _INLINE else None for name, v in fields.items() if v != b""
        }
    return previews


async def _family(
    store: RunStore, run_id: str, depth: int = 0, room: int = _CHILDREN_SHOWN
) -> list[tuple[int, RunRecord]]:
    """Sub-agents in the order of a tree, each with its depth."""
    found: list[tuple[int, RunRecord]] = []
    children = await store.runs(await store.names(("LRANGE", f"children:{run_id}", -room, -1)))
    sizes = await store.values(*(("LLEN", f"children:{child.id}") for child in children))
    for child, size in zip(children, sizes, strict=True):
        found.append((depth, child))
        if int(size) and len(found) < room:
            found += await _family(store, child.id, depth + 1, room - len(found))
    return found[:room]
