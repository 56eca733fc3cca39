"""The parts of a reply, as a page shows them."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import msgspec

from celeriac.views.format import pretty
from celeriac.web import markdown
from celeriac_workers.text import shorten

_FOLDED = {"thinking": "Thinking", "compaction": "Summary of the conversation so far"}
_LONGEST_FOLDED = 20_000


@dataclass
class Citation:
    title: str
    url: str | None
    quote: str


@dataclass
class Part:
    title: str | None
    """With one, it is folded away."""
    text: str
    is_markdown: bool = True
    citations: list[Citation] = field(default_factory=list)


def parts(blocks: list[dict[str, Any]]) -> list[Part]:
    found: list[Part | None] = []
    for is_text, group in itertools.groupby(blocks, lambda block: block["type"] == "text"):
        same = list(group)
        found += [_text(same)] if is_text else map(_folded, same)
    return [part for part in found if part and part.text.strip()]


def _text(blocks: list[dict[str, Any]]) -> Part:
    """A sentence with a citation comes as a block of its own, in the middle of the Markdown."""
    part = Part(None, "")
    for block in blocks:
        part.text += block["text"]
        for cited in block.get("citations") or ():
            url = next(filter(markdown.is_safe_link, (cited.get("url"), cited.get("source"))), None)
            title = cited.get("title") or cited.get("document_title") or url or "A document"
            part.citations.append(Citation(title, url, shorten(cited.get("cited_text") or "", 500)))
            part.text += f"&#91;{len(part.citations)}&#93;"
    return part


def _folded(block: dict[str, Any]) -> Part | None:
    kind = block["type"]
    if kind in ("tool_use", "redacted_thinking"):
        return None
    if kind in _FOLDED:
        return Part(_FOLDED[kind], block.get("thinking") or block.get("content") or "")
    shown = block.get("input", block.get("content", block))
    title = f"Server tool: {block['name']}" if "name" in block else kind.replace("_", " ").capitalize()
    return Part(title, pretty(msgspec.json.encode(shown)[:_LONGEST_FOLDED]), is_markdown=False)
