"""A conversation from elsewhere, as the beginning of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from pydantic_core import PydanticSerializationError, to_jsonable_python

from celeriac import inputs, prompting
from celeriac.claude.reply import THINKING
from celeriac.errors import InvalidInput
from celeriac_workers.text import dump

MOST_MESSAGES = 2000


def read(messages: Sequence[Any]) -> list[bytes]:
    """Without thinking, which is bound to the request that it came from, and without cache markers."""
    inputs.expect(InvalidInput, messages=(messages, list | tuple))
    try:
        plain = msgspec.json.decode(dump(to_jsonable_python(messages, exclude_none=True)))
    except (PydanticSerializationError, ValueError) as error:
        raise InvalidInput(f"messages= must be plain JSON or the SDK's messages ({error}).") from None
    kept, asked = [], set[str]()
    for number, message in enumerate(plain, 1):
        role, blocks = _parts(number, message)
        answered = {block.get("tool_use_id") for block in blocks if block["type"] == "tool_result"}
        if answered != asked:
            raise InvalidInput(
                f"Message {number} must hold a tool_result for each tool_use just before it, and no other."
            )
        asked = {block.get("id") or "" for block in blocks if block["type"] == "tool_use"}
        kept += [dump({"role": role, "content": blocks})] if blocks else []
    if asked:
        raise InvalidInput("messages= ends with a tool_use. Add its tool_result, or leave that message out.")
    if len(kept) > MOST_MESSAGES or sum(map(len, kept)) > prompting.MAX_PROMPT_BYTES:
        raise InvalidInput(
            f"messages= is over {MOST_MESSAGES:,} messages or {prompting.MAX_PROMPT_BYTES // 10**6} MB. "
            "Give its end."
        )
    return kept


def _parts(number: int, message: Any) -> tuple[str, list[dict[str, Any]]]:
    role, content = (
        (message.get("role"), message.get("content")) if isinstance(message, Mapping) else (None, None)
    )
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    is_whole = isinstance(blocks, list) and all(isinstance(b, dict) and "type" in b for b in blocks)
    if role not in ("user", "assistant") or not is_whole:
        raise InvalidInput(
            f"Message {number} needs the role 'user' or 'assistant', and text or blocks as its content. "
            "A system "
            "prompt goes in system=."
        )
    return role, [
        {name: value for name, value in block.items() if name != "cache_control"}
        for block in blocks or ()
        if block["type"] not in THINKING and (block["type"] != "text" or str(block.get("text") or "").strip())
    ]
