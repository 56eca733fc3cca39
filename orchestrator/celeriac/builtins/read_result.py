"""Paging and searching results that were too large to show whole. They are read piece by piece."""

import codecs
import re
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

import msgspec
from pydantic import Field

from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc
from celeriac.turn import references
from celeriac_workers.engine.verdicts import Returned
from celeriac_workers.tools import media
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.context import Context

_MATCHES = 50
_AROUND = 120
_PER_CALL_IN_A_LISTING = 2000
_LINES_AT_ONCE = 500
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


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
            text = _lines(store(), *listing)
        else:
            job = await references.find(store(), context.run_id, ref)
            if attachment:
                return _attachment(await store().calls.value(job, "media"), attachment)
            text = _text(store(), job)
        return await (_search(text, search, offset) if search else _page(text, offset, limit))

    return read_result


async def _text(store: RunStore, job: JobDoc) -> AsyncIterator[str]:
    """A string as itself, and anything else as JSON."""
    decoder, is_string, unread = codecs.getincrementaldecoder("utf-8")(), None, ""
    async for piece in store.calls.pieces(job, "out"):
        text = unread + decoder.decode(piece)
        if is_string is None:
            is_string = text.startswith('"') and not job.failure
            text = text[is_string:]
        if is_string:
            text, unread = _unescape(text)
        yield text


def _unescape(text: str) -> tuple[str, str]:
    """Part of a JSON string, and what is left: an escape that was cut in two, or the closing quote."""
    for end in range(len(text), max(len(text) - _LONGEST_ESCAPE, 0) - 1, -1):
        try:
            return msgspec.json.decode(f'"{text[:end]}"'), text[end:]
        except msgspec.DecodeError:
            continue
    raise ToolError("That result is damaged.")


async def _lines(store: RunStore, turn: int, calls: list[JobDoc]) -> AsyncIterator[str]:
    for first in range(0, len(calls), _LINES_AT_ONCE):
        some, lines = calls[first : first + _LINES_AT_ONCE], [""] * bool(first)
        starts = [await store.calls.starts(some, value, _PER_CALL_IN_A_LISTING) for value in ("in", "out")]
        for call, *data in zip(some, *starts, strict=True):
            given, out = (text.decode(errors="ignore").replace("\n", " ") for text in data)
            cut = " [cut]" if call.size > _PER_CALL_IN_A_LISTING else ""
            lines.append(
                f"{references.reference(turn, call.index)} {call.name} {given} "
                f"{'error' if call.failure else 'output'}: {out}{cut}"
            )
        yield "\n".join(lines)


async def _page(text: AsyncIterator[str], offset: int, limit: int) -> dict[str, Any]:
    page, length, end = "", 0, offset + limit
    async for piece in text:
        page += piece[max(offset - length, 0) : max(end - length, 0)]
        length += len(piece)
    return {"length": length, "next_offset": end if end < length else None, "text": page}


async def _search(text: AsyncIterator[str], wanted: str, offset: int) -> dict[str, Any]:
    pattern, reach = re.compile(re.escape(wanted), re.IGNORECASE), len(wanted) + _AROUND
    matches: list[dict[str, Any]] = []
    window, window_at = "", 0

    def scan(end: int) -> None:
        """For matches that begin before `end`, and after the last one."""
        nonlocal offset
        for found in pattern.finditer(window, min(max(offset - window_at, 0), len(window))):
            if found.start() >= end or len(matches) > _MATCHES:
                break
            passage = window[max(found.start() - _AROUND, 0) : found.end() + _AROUND]
            matches.append({"offset": window_at + found.start(), "text": passage})
            offset = window_at + found.end()
        offset = max(offset, window_at + end)

    async for piece in text:
        window += piece
        scan(len(window) - reach)
        dropped = max(len(window) - reach - _AROUND, 0)
        window, window_at = window[dropped:], window_at + dropped
    scan(len(window))
    more = matches[_MATCHES]["offset"] if len(matches) > _MATCHES else None
    return {"length": window_at + len(window), "next_offset": more, "matches": matches[:_MATCHES]}


def _attachment(stored: bytes, number: int) -> Returned:
    attachments = msgspec.json.decode(stored or b"[]")
    if number > len(attachments):
        raise ToolError(f"That result has {len(attachments)} attachments.")
    block, weight = attachments[number - 1]
    return Returned(msgspec.json.encode(media.placeholder(block, 1)), msgspec.json.encode([[block, weight]]))
