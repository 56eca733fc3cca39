"""The body of a request: laid out for the prompt cache, and compacted before it grows too large."""

import bisect
import itertools
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.claude import betas
from celeriac.claude.context import Context, Memo, user_message
from celeriac.claude.facts import UNKNOWN, Facts, Feature
from celeriac.claude.prices import context_tokens
from celeriac.claude.reply import Reply
from celeriac_workers.text import dump

DEFAULT_MODEL = "claude-opus-5-6"
DEFAULT_MAX_TOKENS = 32_000
MOST_OUTPUT_TOKENS = 128_000
MOST_MARKERS = 4
COMPACT_AT_TOKENS = 150_000
COMPACT_AT_BYTES = 16_000_000  # Bedrock takes 20 MB, and the other platforms more.
COMPACT_AT_IMAGES = 80
_SUMMARY_TOKENS = 8000
_SUMMARY_WAIT = 5
_SUMMARIZE = (
    "Summarize the conversation so far. The summary will replace it, so keep all that is needed to go on: "
    "the task and its constraints in the user's own words, what has been done and found, with ids, figures "
    "and refs of results, and what is left to do. Call no tool, and write only the summary."
)
_IN_JSON = "Give your final answer as JSON that fits this schema, with no other text and no code fence:\n"


class Tries(msgspec.Struct, omit_defaults=True, frozen=True):
    """What earlier attempts at this turn have shown."""

    errors: int = 0
    discards: int = 0
    max_tokens: int = 0
    too_long: bool = False
    halvings: int = 0
    """How often the part to be summarized was itself too long."""
    no_summary: bool = False
    shown: Facts = UNKNOWN
    """What refusals have said of the model. It is remembered once a request works without that."""
    guessed: tuple[Feature, ...] = ()
    """Left out because a refusal did not say what it was for."""


@dataclass
class Request:
    context: Context
    facts: Facts
    body: dict[str, Any]
    betas: list[str] = field(default_factory=list)
    uses: list[Feature] = field(default_factory=list)
    cut: int | None = None
    """It asks for a summary of so many messages, and for no reply."""
    may_compact: bool = True
    may_grow: bool = False
    """Its `max_tokens` is ours, and not yet the model's limit."""

    def take(self, feature: Feature) -> bool:
        if feature not in self.facts.lacks:
            self.uses.append(feature)
        return feature not in self.facts.lacks


def build(
    params: dict[str, Any], system: Any, tools: list[Any], context: Context, facts: Facts, tries: Tries
) -> Request:
    """`params` are the run's; a None among them turns one of our defaults off."""
    facts = facts | tries.shown | Facts(tries.guessed)
    body: dict[str, Any] = {**params, "system": system or [], "tools": tools, "stream": True}
    body["messages"] = context.messages
    request = Request(context, facts, body, list(body.pop("betas", None) or ()))
    limit = facts.max_tokens or MOST_OUTPUT_TOKENS
    body["max_tokens"] = min(params.get("max_tokens") or max(DEFAULT_MAX_TOKENS, tries.max_tokens), limit)
    request.may_grow = not params.get("max_tokens") and body["max_tokens"] < limit
    request.may_compact = "context_management" not in params
    _fit_to_model(request)
    if request.may_compact:
        _compact(request, tries)
    if container := context.memo.container:  # Its id outlives `expires_at` by weeks.
        given = body.get("container")
        body["container"] = given | {"id": container["id"]} if isinstance(given, dict) else container["id"]
    _mark_for_cache(request)
    body["messages"] = list(map(msgspec.Raw, body["messages"]))
    request.body = {key: value for key, value in body.items() if value is not None and value != []}
    request.betas = betas.for_request(request.body, request.betas)
    return request


def _fit_to_model(request: Request) -> None:
    body = request.body
    if not request.take(Feature.EAGER_INPUT):
        body["tools"] = [_without(tool, "eager_input_streaming") for tool in body["tools"]]
    if (wanted := (body.get("output_config") or {}).get("format")) and not request.take(Feature.FORMAT):
        body["output_config"] = _without(body["output_config"], "format") or None
        body["system"] = [
            *body["system"],
            {"type": "text", "text": _IN_JSON + dump(wanted["schema"]).decode()},
        ]


def _compact(request: Request, tries: Tries) -> None:
    body, memo = request.body, request.context.memo
    # A threshold's summary is capped by `max_tokens`, and would be cut off without a word.
    by_itself = not memo.summarized and body["max_tokens"] >= _SUMMARY_TOKENS
    by_itself = by_itself and Feature.THRESHOLD not in request.facts.lacks
    if memo.summarized:
        request.betas.append(betas.SUMMARIZE)
    if tries.too_long or (not tries.no_summary and _is_large(request, by_itself)):
        request.cut = choose_cut(request.context, tries.halvings)
    if request.cut:
        _ask_for_summary(request, request.cut)
    elif by_itself and request.take(Feature.THRESHOLD):
        body["context_management"] = {"edits": [{"type": "compact_20260112", "instructions": _SUMMARIZE}]}
    if memo.context_at and not (memo.summaries or memo.summarized):  # It starts with a threshold's summary.
        request.betas.append(betas.THRESHOLD)


def _is_large(request: Request, server_watches_tokens: bool) -> bool:
    """The server's threshold cannot see the limits on bytes, images and pages."""
    memo, window = request.context.memo, request.facts.window or 200_000
    if not memo.tokens or memo.hold_inbox or memo.summary_wait:
        return False
    return (
        (not server_watches_tokens and memo.tokens > min(COMPACT_AT_TOKENS, window * 3 // 4))
        or sum(map(len, request.context.messages)) > COMPACT_AT_BYTES
        or memo.images > COMPACT_AT_IMAGES
        or memo.pages > (100 if window <= 200_000 else 600)
    )


def choose_cut(context: Context, halvings: int) -> int | None:
    """All but the newest round; or a half of that in bytes, a quarter, and so on."""
    cuts, sizes = context.cuts(), [0, *itertools.accumulate(map(len, context.messages))]
    if not cuts:
        return None
    return cuts[max(bisect.bisect(cuts, sizes[cuts[-1]] >> halvings, key=sizes.__getitem__) - 1, 0)]


def _ask_for_summary(request: Request, cut: int) -> None:
    body = request.body
    body |= {"messages": body["messages"][:cut], "stop_sequences": None}
    body["output_config"] = _without(body.get("output_config") or {}, "format") or None
    body["max_tokens"] = min(max(body["max_tokens"], _SUMMARY_TOKENS), request.facts.max_tokens or 10**9)
    if request.take(Feature.SUMMARIZE):
        body["compaction"] = {"type": "summarize", "instructions": _SUMMARIZE}
    else:
        body["messages"].append(user_message([{"type": "text", "text": _SUMMARIZE}]))
        body["tool_choice"] = {"type": "none"}


def _mark_for_cache(request: Request) -> None:
    """The marker on the tail caches this run's history. The one on the system prompt, or else on the last
    tool, lets other runs of the agent share what comes before it."""
    body = request.body
    spare = MOST_MARKERS - sum("cache_control" in block for block in body["system"])
    if "cache_control" in body:
        marker = body.pop("cache_control")
    elif request.take(Feature.CACHE):
        is_long = request.context.memo.slow and spare == MOST_MARKERS and request.take(Feature.LONG_CACHE)
        marker = {"type": "ephemeral", "ttl": "1h"} if is_long else {"type": "ephemeral"}
    else:
        return
    if not (marker and spare):
        return
    if spare == MOST_MARKERS:
        head = "system" if body["system"] else "tools"
        body[head], spare = _mark_last(body[head], marker), spare - 1
    if request.take(Feature.AUTOMATIC_CACHE):
        body["cache_control"] = marker
        return
    # Such caches look back only 20 blocks, so the end of the previous request is marked as well.
    messages = body["messages"] = list(body["messages"])
    ours = [at for at, message in enumerate(messages) if message.startswith(b'{"role":"user"')]
    for at in ours[-min(spare, 2) :]:
        messages[at] = user_message(_mark_last(msgspec.json.decode(messages[at])["content"], marker))


def _mark_last(blocks: list[Any], marker: Any) -> list[Any]:
    return [*blocks[:-1], blocks[-1] | {"cache_control": marker}]


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def next_memo(request: Request, reply: Reply, tries: Tries) -> Memo:
    context, memo = request.context, request.context.memo
    if reply.has_summary:  # The server has compacted, and ignores all before this reply.
        memo = Memo(context.end, slow=memo.slow, container=memo.container, pauses=memo.pauses)
    return replace(
        memo,
        context_bytes=0 if reply.has_summary else sum(map(len, context.log)),
        tokens=context_tokens(reply.usage),
        summary_wait=_SUMMARY_WAIT if tries.no_summary else max(memo.summary_wait - 1, 0),
        hold_inbox=reply.keeps_turn_open,
        cut_off=reply.stop_reason == "max_tokens",
        pauses=memo.pauses + 1 if reply.stop_reason in ("pause_turn", "compaction") else 0,
        corrections=0,
        container=reply.stop.get("container") or memo.container,
    )
