"""Paging and searching results that were too large to show whole."""

import itertools
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from pydantic import Field

from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc
from celeriac.turn import references
from celeriac_workers.engine.verdicts import Returned
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.context import Context

_MATCHES = 50
_AROUND = 120
_PER_CALL_IN_A_LISTING = 2000


def make_read_result(store: Callable[[], RunStore]) -> Callable[..., Any]:
    async def read_result(
        context: Context,
        ref: str,
        offset: Annotated[int, Field(ge=0)] = 0,
        limit: Annotated[int, Field(ge=1, le=80_000)] = 20_000,
        search: str | None = None,
        attachment: Annotated[int, Field(ge=1)] | None = None,
    ) -> Any:
        """Read or search a result of an earlier turn that was cut short or not shown.

        Args:
            ref: The result's ref, such as r2-0; a turn's, such as r2, for a line per call; or a tool's name.
            offset: The character to start at.
            limit: How many characters to return.
            search: Return the passages that contain this text, in any case, instead of a page.
            attachment: Return this image or PDF of the result, counting from 1.
        """
        if listing := await references.whole_round(store(), context.run_id, ref):
            text = await _lines(store(), *listing)
        else:
            job = await references.find(store(), context.run_id, ref)
            stored = await store().calls.value(job, "media" if attachment else "out")
            if attachment:
                return _attachment(stored, attachment)
            text = (
                msgspec.json.decode(stored)
                if stored.startswith(b'"') and not job.failure
                else stored.decode()
            )
        return _search(text, search, offset) if search else _page(text, offset, limit)

    return read_result


async def _lines(store: RunStore, turn: int, calls: list[JobDoc]) -> str:
    lines = []
    starts = [await store.calls.starts(calls, value, _PER_CALL_IN_A_LISTING) for value in ("in", "out")]
    for call, *data in zip(calls, *starts, strict=True):
        given, out = (text.decode(errors="ignore").replace("\n", " ") for text in data)
        cut = " [cut]" if call.size > _PER_CALL_IN_A_LISTING else ""
        lines.append(
            f"{references.reference(turn, call.index)} {call.name} {given} "
            f"{'error' if call.failure else 'output'}: {out}{cut}"
        )
    return "\n".join(lines)


def _page(text: str, offset: int, limit: int) -> dict[str, Any]:
    end = offset + limit
    return {"length": len(text), "next_offset": end if end < len(text) else None, "text": text[offset:end]}


def _search(text: str, wanted: str, offset: int) -> dict[str, Any]:
    found = list(
        itertools.islice(
            re.compile(re.escape(wanted), re.IGNORECASE).finditer(text, min(offset, len(text))), _MATCHES + 1
        )
    )
    matches = [
        {"offset": m.start(), "text": text[max(m.start() - _AROUND, 0) : m.end() + _AROUND]}
        for m in found[:_MATCHES]
    ]
    return {
        "length": len(text),
        "next_offset": found[-1].start() if len(found) > _MATCHES else None,
        "matches": matches,
    }


def _attachment(stored: bytes, number: int) -> Returned:
    attachments = msgspec.json.decode(stored or b"[]")
    if number > len(attachments):
        raise ToolError(f"That result has {len(attachments)} attachments.")
    return Returned(b'"[attachment 1]"', msgspec.json.encode([attachments[number - 1]]))
