"""The body of a request: laid out for the prompt cache, and compacted before it grows too large."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from celeriac.claude.prices import prompt_tokens
from celeriac.claude.reply import Reply
from celeriac.claude.steps import Tries

DEFAULT_MODEL = "claude-opus-5-6"
DEFAULT_MAX_TOKENS = 32_000
COMPACT_AT_TOKENS = 150_000
# Half the 32 MB body limit: the summary request must still hold the newest round's attachments.
COMPACT_AT_BYTES = 16_000_000
COMPACT_AT_IMAGES = 80
THRESHOLD_BETA, ON_DEMAND_BETA = "compact-2026-01-12", "compact-2026-09-04"


class Memo(msgspec.Struct, omit_defaults=True, frozen=True):
    """What one turn leaves for the next."""

    context_at: int
    """Where in the log the context starts: at the newest summary."""
    context_bytes: int = 0
    tokens: int = 0
    summarized: bool = False
    """Compacted on demand. The API takes no such summary together with a compaction threshold."""
    hold_inbox: bool = False
    """Claude's turn is still open on the server, so no new message may come in yet."""
    pauses: int = 0
    corrections: int = 0
    slow: bool = False
    """A round has outlasted the five-minute cache."""
    container: dict[str, Any] | None = None


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    betas: list[str]
    summarizing: bool


def build(
    params: dict[str, Any], system: Any, tools: list[Any], messages: list[bytes], memo: Memo, tries: Tries
) -> Request:
    """`params` are the agent's; a None among them turns one of our defaults off."""
    body = {"max_tokens": DEFAULT_MAX_TOKENS, **params}
    betas = list(body.pop("betas", ()))
    body["max_tokens"] = max(body["max_tokens"], tries.max_tokens)
    compacts = "context_management" not in params
    summarizing = compacts and (tries.too_long or _needs_summary(messages, memo))
    if summarizing:
        body |= {"compaction": {"type": "summarize"}, "stop_sequences": None}
        body["output_config"] = {
            k: v for k, v in body.get("output_config", {}).items() if k != "format"
        } or None
    if summarizing or memo.summarized:
        betas.append(ON_DEMAND_BETA)
    elif compacts:
        body["context_management"] = {"edits": [{"type": "compact_20260112"}]}
    if compacts and not memo.summarized:
        betas.append(THRESHOLD_BETA)
    if memo.container and datetime.fromisoformat(memo.container["expires_at"]) > datetime.now(UTC):
        body["container"] = memo.container["id"]

    # The marker on the tail caches this run's history. The one on the system prompt, or else on
    # the last tool, lets other runs of the agent share what comes before it.
    marked_by_user = any("cache_control" in block for block in system or ())
    marker = {"type": "ephemeral", "ttl": "1h"} if memo.slow and not marked_by_user else {"type": "ephemeral"}
    if (marker := body.setdefault("cache_control", marker)) and not marked_by_user:
        if system:
            system = _mark_last(system, marker)
        else:
            tools = _mark_last(tools, marker)
    body |= {"system": system, "tools": tools, "messages": list(map(msgspec.Raw, messages)), "stream": True}
    return Request({k: v for k, v in body.items() if v is not None}, list(dict.fromkeys(betas)), summarizing)


def _mark_last(blocks: list[Any], marker: Any) -> list[Any]:
    return [*blocks[:-1], blocks[-1] | {"cache_control": marker}]


def _needs_summary(messages: list[bytes], memo: Memo) -> bool:
    """The server's threshold watches tokens. It cannot see the limits on bytes and on images."""
    if not memo.tokens or memo.hold_inbox:
        return False
    return (
        (memo.summarized and memo.tokens > COMPACT_AT_TOKENS)
        or sum(map(len, messages)) > COMPACT_AT_BYTES
        or sum(message.count(b'"type":"image"') for message in messages) > COMPACT_AT_IMAGES
    )


def next_memo(memo: Memo, request: Request, reply: Reply, messages: list[bytes]) -> Memo:
    paused = reply.stop_reason in ("pause_turn", "compaction")
    return Memo(
        context_at=memo.context_at + len(messages) * reply.has_summary,
        context_bytes=0 if reply.has_summary else sum(map(len, messages)),
        tokens=0
        if request.summarizing
        else prompt_tokens(reply.usage) + (reply.usage.get("output_tokens") or 0),
        summarized=memo.summarized or request.summarizing,
        hold_inbox=reply.stop_reason == "pause_turn"
        or (reply.stop_reason == "tool_use" and reply.has_open_server_call),
        pauses=memo.pauses + 1 if paused else 0,
        slow=memo.slow,
        container=reply.stop.get("container") or memo.container,
    )


def for_partner_cloud(body: dict[str, Any]) -> dict[str, Any]:
    """Their clients want plain data. Their caches want markers on blocks, and look back only 20
    of them, so the end of the previous request is marked as well."""
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(body))
    if marker := plain.pop("cache_control", None):
        spare = 4 - sum("cache_control" in block for block in (*plain.get("system", ()), *plain["tools"]))
        for message in [m for m in reversed(plain["messages"]) if m["role"] == "user"][: min(spare, 2)]:
            message["content"] = _mark_last(message["content"], marker)
    return plain
