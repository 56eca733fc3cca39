"""From what a caller gives as a prompt or a message to the API's content blocks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.text import dump, repair, shorten
from celeriac_workers.tools import media

Prompt = str | Sequence[str | media.File | Mapping[str, Any]]
MAX_PROMPT_BYTES = 15_000_000
MAX_PROMPT_ATTACHMENTS = 100
LIMITS = f"the limit of {MAX_PROMPT_BYTES // 10**6} MB and {MAX_PROMPT_ATTACHMENTS} attachments"

# The fields that a block must have, and those that it may.
_BLOCKS = {
    "text": ({"text"}, set()),
    "image": ({"source"}, set()),
    "document": ({"source"}, {"title", "context", "citations"}),
    "search_result": ({"source", "title", "content"}, {"citations"}),
    "container_upload": ({"file_id"}, set()),
}


def to_blocks(prompt: Prompt) -> list[dict[str, Any]]:
    parts = [prompt] if isinstance(prompt, str | Mapping | media.File) else prompt
    if not isinstance(parts, list | tuple):
        raise InvalidInput(f"A prompt is text or a list of content blocks, not {type(prompt).__name__}.")
    try:
        blocks = [
            block for block in map(_to_block, parts) if block["type"] != "text" or block["text"].strip()
        ]
        encoded = repair(json.dumps(blocks, ensure_ascii=False, allow_nan=False))
    except (ValueError, TypeError, OSError) as error:
        raise InvalidInput(f"The prompt cannot be used: {error}.") from error
    if not blocks:
        raise InvalidInput("The prompt is empty. Give Claude some text.")
    blocks = list(json.loads(encoded))
    if share_of_limit(blocks) > 1:
        raise InvalidInput(f"The prompt is over {LIMITS}. Let a tool read the material.")
    return blocks


def share_of_limit(blocks: list[dict[str, Any]]) -> float:
    attachments = sum(block["type"] in ("image", "document") for block in blocks)
    return max(len(dump(blocks)) / MAX_PROMPT_BYTES, attachments / MAX_PROMPT_ATTACHMENTS)


def _to_block(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, media.File):
        data = part.read()
        return (
            _attachment(data, None)
            if media.looks_like_media(data)
            else media.text_document(data, part.name).block
        )
    part = part.to_dict() if hasattr(part, "to_dict") else part
    if not isinstance(part, Mapping) or part.get("type") not in _BLOCKS:
        raise ValueError(f"each part must be text, a File, or a block of type {', '.join(_BLOCKS)}")
    needed, optional = _BLOCKS[part["type"]]
    # Cache markers are placed by the request, which may hold only four.
    block = {key: value for key, value in part.items() if value is not None and key != "cache_control"}
    if not needed <= block.keys() - {"type"} <= needed | optional or not isinstance(
        block.get("text", ""), str
    ):
        raise ValueError(f"a {part['type']} block takes the fields {', '.join(sorted(needed | optional))}")
    embedded = media.embedded_bytes(block)
    return block if embedded is None else _attachment(embedded, block)


def _attachment(data: bytes, given: dict[str, Any] | None) -> dict[str, Any]:
    prepared = media.prepare(data, given)
    return {"type": "text", "text": prepared} if isinstance(prepared, str) else prepared.block


def text_of(blocks: list[dict[str, Any]]) -> str:
    return "\n".join(block.get("text") or f"[{block['type']}]" for block in blocks)


def preview(blocks: list[dict[str, Any]]) -> str:
    return shorten(" ".join(text_of(blocks)[:1000].split()), 200)
