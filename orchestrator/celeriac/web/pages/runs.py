"""The list of runs, below an overview."""

from typing import Any
from urllib.parse import urlencode

from tornado import web

from celeriac.store.listing import Filter
from celeriac.store.records import Status, read_status
from celeriac.views import overview
from celeriac.views.typed import read_labels
from celeriac.web.base import Page

_PER_PAGE = 50
_BOXES = {"agent": "Agent", "tenant": "Tenant", "label": "label=value", "id": "Id starts with"}


class RunList(Page):
    @web.authenticated
    async def get(self) -> None:
        typed = {name: self.text(name).strip() for name in ("status", "person", *_BOXES)}

        def link(**changes: Any) -> str:
            return "?" + urlencode({name: value for name, value in (typed | changes).items() if value})

        shown = await self.fetch(self._load(typed))
        self.render(
            "runs.html", typed=typed, boxes=_BOXES, link=link, statuses=list(Status), size=_PER_PAGE, **shown
        )

    async def _load(self, typed: dict[str, str]) -> dict[str, Any]:
        store, offset = self.app.store, self.number("offset") or 0
        wanted = Filter(
            agent=typed["agent"],
            status=read_status(typed["status"]) if typed["status"] else None,
            needs_person=bool(typed["person"]),
            id_prefix=typed["id"],
            tenant=typed["tenant"],
            labels=read_labels([typed["label"]]),
        )
        runs, total = await store.listing.page(wanted, offset, _PER_PAGE)
        return {
            "runs": runs,
            "total": total,
            "offset": offset,
            "overview": await overview.load(store),
            "now": store.now,
        }
