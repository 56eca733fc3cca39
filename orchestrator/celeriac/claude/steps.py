"""What to do after a request: a table from stop reasons and errors to steps. It performs nothing."""

import email.utils
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from celeriac.claude.reply import Reply

MOST_OUTPUT_TOKENS = 128_000
MOST_DISCARDS = 3
MOST_PAUSES = 20
_LONGEST_BACKOFF = 60


class Tries(msgspec.Struct, omit_defaults=True, frozen=True):
    """What earlier attempts at this turn have shown."""

    errors: int = 0
    discards: int = 0
    max_tokens: int = 0
    too_long: bool = False


@dataclass(frozen=True)
class Keep:
    """Store the reply, then run its calls, ask again, or finish."""

    then: Literal["call", "ask", "finish"]


@dataclass(frozen=True)
class Retry:
    """Discard the reply and take the turn again."""

    note: str
    tries: Tries
    delay: float = 0
    slows_fleet: bool = False


@dataclass(frozen=True)
class Stop:
    status: Literal["paused", "failed"]
    reason: str


Step = Keep | Retry | Stop


def after_reply(reply: Reply, tries: Tries, *, max_tokens: int, pauses: int, summarizing: bool) -> Step:
    calls = reply.of_type("tool_use")
    match reply.stop_reason:
        case "refusal":
            details = reply.stop.get("stop_details") or {}
            said = ": ".join(filter(None, [details.get("category"), details.get("explanation")]))
            return Stop("failed", f"Claude refused ({said or 'no reason given'}). Send a changed request.")
        case "max_tokens":
            more = replace(tries, max_tokens=min(max_tokens * 2, MOST_OUTPUT_TOKENS))
            return discard(f"the reply was cut off at max_tokens={max_tokens}", more)
        case "model_context_window_exceeded":
            return _too_long(tries, summarizing)
        case None | "server_timeout" | "schema_enforcement_failed":
            return discard(f"the reply ended early (stop reason: {reply.stop_reason})", tries)
        case _ if summarizing:
            return Keep("ask") if reply.has_summary else discard("compaction gave no summary", tries)
        case "tool_use" if not reply.malformed and calls and _well_formed(calls):
            return Keep("call")
        case "end_turn" | "stop_sequence" if not calls:
            return Keep("finish")
        case "pause_turn" | "compaction" if not calls:
            stuck = Stop("paused", f"Claude paused its turn {MOST_PAUSES} times in a row. Resume to go on.")
            return stuck if pauses >= MOST_PAUSES else Keep("ask")
        case "tool_use" | "end_turn" | "stop_sequence" | "pause_turn" | "compaction":
            return discard("the reply's tool calls were malformed", tries)
    return Stop("failed", f"The reply has an unknown stop reason, {reply.stop_reason!r}. Upgrade Celeriac.")


def _well_formed(calls: list[dict[str, Any]]) -> bool:
    ids = {call.get("id") for call in calls}
    return len(ids) == len(calls) and all(ids) and all(isinstance(call.get("input"), dict) for call in calls)


def after_error(error: Exception, tries: Tries, *, summarizing: bool) -> Step:
    import anthropic

    if isinstance(error, anthropic.APIStatusError):
        return _after_refusal(error, tries, summarizing)
    if isinstance(error, anthropic.APIConnectionError | OSError):
        return _transient(f"cannot reach the API ({type(error).__name__})", tries)
    if isinstance(error, NoClient) or "authentication" in str(error) or "credentials" in repr(error).lower():
        return Stop(
            "paused",
            (
                f"The worker that takes turns has no usable credentials ({error}). "
                "Set ANTHROPIC_API_KEY there, then resume."
            ),
        )
    return discard(f"the reply could not be read ({type(error).__name__})", tries)


class NoClient(Exception):
    """The client factory raised."""


def _after_refusal(error: Any, tries: Tries, summarizing: bool) -> Step:
    status, kind, message = error.status_code, str(error.type), str(error.api_message or error.message)
    said = f"The API answered {kind if error.type else status}: {message}"
    if "spend_limit" in str(error.error_code) or message.startswith("You have reached your specified"):
        return Stop("paused", f"{said} Raise the spend limit, then resume.")
    if kind in ("authentication_error", "billing_error", "permission_error") or status in (401, 402, 403):
        return Stop("paused", f"{said} Mend the key or the account, then resume.")
    if kind in ("rate_limit_error", "throttlingException") or status == 429:
        retry = _transient("the API is limiting this fleet", tries, _retry_after(error.response.headers))
        return Retry(retry.note, retry.tries, retry.delay, slows_fleet=True)
    if "prompt is too long" in message or kind == "request_too_large" or status == 413:
        return _too_long(tries, summarizing, said)
    permanent = kind in ("invalid_request_error", "not_found_error", "validationException")
    permanent = permanent or (400 <= status < 500 and status not in (408, 409))
    if {"true": False, "false": True}.get(error.response.headers.get("x-should-retry"), permanent):
        return Stop("failed", said)
    return _transient(
        f"the API answered {kind if error.type else status}", tries, _retry_after(error.response.headers)
    )


def _transient(note: str, tries: Tries, asked: float | None = None) -> Retry:
    backoff = min(0.5 * 2 ** min(tries.errors, 10), _LONGEST_BACKOFF) * random.uniform(0.75, 1)
    return Retry(
        note, replace(tries, errors=tries.errors + 1), backoff if asked is None else max(asked, 0.05)
    )


def discard(problem: str, tries: Tries) -> Retry | Stop:
    if tries.discards >= MOST_DISCARDS:
        return Stop("failed", f"After {tries.discards + 1} attempts, {problem}.")
    return Retry(problem, replace(tries, discards=tries.discards + 1), 0.1 * tries.discards)


def _too_long(tries: Tries, summarizing: bool, said: str = "The reply overran the window.") -> Retry | Stop:
    if summarizing or tries.too_long:
        return Stop("failed", f"The conversation does not fit the model and cannot be compacted. {said}")
    return Retry("compacting", replace(tries, too_long=True))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            return min(float(headers["retry-after-ms"]) / 1000, 86400)
        value = headers["retry-after"]
        date = email.utils.parsedate_tz(value)
        return min(email.utils.mktime_tz(date) - time.time() if date else float(value), 86400)
    except (KeyError, ValueError):
        return None
