"""A call's data: previews for its row, and the whole at an address of its own."""

import base64
from dataclasses import dataclass, field
from typing import Any

import msgspec
from tornado import web

from celeriac.errors import NotFound
from celeriac.store.calls import Value
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc
from celeriac.views.format import pretty, printable
from celeriac.web.base import Page

_WHOLE, _PREVIEW, _IN_A_ROW = 20_000, 2000, 300
_SERVED_AS_THEY_ARE = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_kinds: dict[tuple[str, int | None], list[str]] = {}  # Attachments are large, and never change.


@dataclass
class Preview:
    error: str = ""
    texts: dict[str, tuple[str, bool]] = field(default_factory=dict)
    """Of an open row: each value, and whether it is cut."""
    attachments: list[str] = field(default_factory=list)
    """Their media types."""


async def previews(store: RunStore, calls: list[JobDoc], opened: list[JobDoc]) -> dict[str, Preview]:
    found, failed = {call.id: Preview() for call in calls}, [call for call in calls if call.failure]
    for call, start in zip(failed, await store.calls.starts(failed, "out", _IN_A_ROW), strict=True):
        found[call.id].error = printable(start.decode(errors="ignore")) + "…" * (call.size > _IN_A_ROW)
    for value in ("in", "out", "traceback"):
        for call, start in zip(opened, await store.calls.starts(opened, value, _WHOLE + 1), strict=True):
            if start:
                is_cut = len(start) > _WHOLE
                found[call.id].texts[value] = (
                    _readable(call, value, start[:_PREVIEW] if is_cut else start),
                    is_cut,
                )
    for call in (call for call in opened if call.media):
        if (call.id, call.ended) not in _kinds:
            if len(_kinds) > 10_000:
                _kinds.clear()
            _kinds[call.id, call.ended] = list(map(_media_type, await _blocks(store, call)))
        found[call.id].attachments = _kinds[call.id, call.ended]
    return found


def _readable(call: JobDoc, value: str, stored: bytes) -> str:
    is_json = value == "in" or (value == "out" and not call.failure)
    return pretty(stored) if is_json else printable(stored.decode(errors="ignore"))


async def _blocks(store: RunStore, call: JobDoc) -> list[dict[str, Any]]:
    return [block for block, _ in msgspec.json.decode(await store.calls.value(call, "media") or b"[]")]


def _media_type(block: dict[str, Any]) -> str:
    match block:
        case {"source": {"type": "base64", "media_type": str(kind)}} if kind in _SERVED_AS_THEY_ARE:
            return kind
    return "text/plain"


class _OfCall(Page):
    async def call(self, call_id: str) -> JobDoc:
        if run_id := self.text("run"):
            await self.app.store.runs.get(run_id)  # It may have to come back from history.
        if job := await self.app.store.calls.job(call_id):
            return job
        raise NotFound("There is no such call. Its run may be pruned.")


class CallData(_OfCall):
    @web.authenticated
    async def get(self, call_id: str, value: Value) -> None:
        call = await self.fetch(self.call(call_id))
        stored = await self.fetch(self.app.store.calls.value(call, value))
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(_readable(call, value, stored) if len(stored) < 1_000_000 else stored)


class CallAttachment(_OfCall):
    @web.authenticated
    async def get(self, call_id: str, number: str) -> None:
        blocks = await self.fetch(_blocks(self.app.store, await self.fetch(self.call(call_id))))
        if not 0 < int(number) <= len(blocks):
            raise web.HTTPError(404, "That call has no such attachment.")
        kind = _media_type(block := blocks[int(number) - 1])
        self.set_header("Content-Security-Policy", "script-src 'none'; frame-ancestors 'self'")
        self.set_header("Content-Type", f"{kind}; charset=utf-8" if kind == "text/plain" else kind)
        self.write(
            pretty(msgspec.json.encode(block))
            if kind == "text/plain"
            else base64.b64decode(block["source"]["data"])
        )
