"""What to do after an error: a table from the API's refusals to steps. It performs nothing."""

import dataclasses
import email.utils
import random
import re
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from celeriac.claude.batches import BatchError, Result
from celeriac.claude.facts import Facts, Feature
from celeriac.claude.request import Request, Tries
from celeriac.claude.steps import Retry, Step, Stop, discard, no_summary, too_long

_LONGEST_BACKOFF = 60
# Platforms word their refusals differently, so these look for what the wordings share.
_SPEND_LIMIT = re.compile(r"spend_limit|you have reached your specified")
_ACCOUNT = re.compile(
    r"credit balance|organization_(on_hold|type)|cmek_(key_d|key_net|not)|linked_\w*billing"
    r"|inference_geo_required|data retention"
    r"|(organization|workspace|account) (has been|is) "
    r"(disabled|archived|suspended|on hold)"
)
_TOO_LONG = re.compile(
    r"(prompt|input) is too long|request_\w*too_large|values_limit_exceeded|exceeds? context limit"
    r"|too much media|many-image"
    r"|too many (total|image|doc|pages|pdf)"
    r"|maximum of \d+ (pdf pages|images)|(request|payload|body).{0,30}too large"
)
_WINDOW = re.compile(r"too long: \d+ tokens > (\d+)")
_MOST_OUTPUT = re.compile(
    r"max_tokens: \d+ > (\d+)|maximum tokens you requested exceeds the model limit of (\d+)"
)
_NAMES = {
    Feature.SUMMARIZE: re.compile(
        r"^\W*compaction\W|compaction.{0,40}not support|support.{0,20}compaction|compact-2026-09"
    ),
    Feature.THRESHOLD: re.compile(r"context.management|compact_2026|compact-2026-01"),
    Feature.EAGER_INPUT: re.compile(r"eager_input"),
    Feature.LONG_CACHE: re.compile(r"\bttl\b"),
    Feature.AUTOMATIC_CACHE: re.compile(r"cache_control|caching"),
    Feature.CACHE: re.compile(r"cache_control|caching"),
    Feature.FORMAT: re.compile(
        r"output_config(\.format)?: extra|support.{0,20}(output.format|structured output)"
    ),
}
_UNNAMED = re.compile(
    r"beta|malformed input|unsupported (field|param|feature)|un(known|recognized) (field|param)"
)
_FILE = re.compile(
    r"\b(image|pdf|document|file|url|source)s?\b|image_|file_id|media_type|search.result|tool.reference|citations"
)
_MESSAGE = re.compile(r"messages\.(\d+)\.")


def no_credentials(error: Exception) -> Stop:
    return Stop(
        "paused",
        f"The worker that takes turns has no usable credentials ({error}). Set ANTHROPIC_API_KEY there, "
        "then resume.",
    )


def after_error(error: Exception, request: Request, tries: Tries) -> Step:
    import anthropic

    if isinstance(error, anthropic.APIStatusError):
        return _after_status(error, error.response.headers, request, tries)
    if isinstance(error, anthropic.APIConnectionError | OSError):
        return _transient(f"cannot reach the API ({type(error).__name__})", tries)
    if "authentication" in str(error) or "credentials" in repr(error).lower():
        return no_credentials(error)
    return discard(f"the reply could not be read ({type(error).__name__})", tries)


def after_result(result: Result, request: Request, tries: Tries) -> Step:
    """One from a batch that is no message. A batch's limits are apart from those of streams."""
    if result.type != "errored":
        return _transient(f"its place in a batch was {result.type}", tries)
    step = _after_status(BatchError.of(result), {}, request, tries)
    return dataclasses.replace(step, slows_account=False) if isinstance(step, Retry) else step


def _after_status(error: Any, headers: Mapping[str, str], request: Request, tries: Tries) -> Step:
    status, kind, message = error.status_code, str(error.type or ""), str(error.api_message or error.message)
    said = f"The API answered {kind or status}: {message}"
    said += f" (request {error.request_id})" if error.request_id else ""
    words = f"{message} {error.error_code or ''} {kind}".lower()
    if _SPEND_LIMIT.search(words):
        return Stop("paused", f"{said} Raise the spend limit, then resume.")
    if (
        status in (401, 402, 403)
        or kind in ("authentication_error", "billing_error", "permission_error")
        or _ACCOUNT.search(words)
    ):
        return Stop("paused", f"{said} Mend the key or the account, then resume.")
    if kind in ("rate_limit_error", "throttlingException") or status == 429:
        retry = _transient("the API is limiting this fleet", tries, _retry_after(headers))
        return Retry(retry.note, retry.tries, retry.delay, slows_account=True)
    if status == 413 or _TOO_LONG.search(words):
        if window := _WINDOW.search(words):
            tries = replace(tries, shown=tries.shown | Facts(window=int(window[1])))
        return too_long(request, tries, said)
    permanent = kind in ("invalid_request_error", "not_found_error", "validationException")
    permanent = (
        permanent or (400 <= status < 500 and status not in (408, 409))
    ) and "body_timeout" not in words
    if {"true": False, "false": True}.get(headers.get("x-should-retry", ""), permanent):
        step = _do_without(words, request, tries) or _mend_context(words, request, tries, said)
        return step or (no_summary(request, tries) if request.cut else Stop("failed", said))
    if request.cut and "compaction_unavailable" in words:
        return no_summary(request, tries)
    return _transient(f"the API answered {kind or status}", tries, _retry_after(headers))


def _do_without(words: str, request: Request, tries: Tries) -> Retry | None:
    """If it is one of our own defaults that was refused."""
    found = _MOST_OUTPUT.search(words)
    if found and (most := int(found[1] or found[2])) < request.body["max_tokens"]:
        return Retry("lowering max_tokens", replace(tries, shown=tries.shown | Facts(max_tokens=most)))
    used = [feature for feature in Feature if feature in request.uses]
    if named := [feature for feature in used if _NAMES[feature].search(words)]:
        return Retry(f"doing without {named[0]}", replace(tries, shown=tries.shown | Facts((named[0],))))
    if used and _UNNAMED.search(words):
        return Retry(f"doing without {used[0]}", replace(tries, guessed=(*tries.guessed, used[0])))
    return None


def _mend_context(words: str, request: Request, tries: Tries, said: str) -> Step | None:
    """If it is something in the conversation, which would be refused in every later request too."""
    context, memo = request.context, request.context.memo
    if "signature" in words and "thinking" in words and memo.thinking_from < context.end:
        return Retry("leaving out earlier thinking", tries, memo=replace(memo, thinking_from=context.end))
    if "container" in words and "container_upload" not in words and memo.container:
        return Retry("starting a new container", tries, memo=replace(memo, container=None))
    blamed = _MESSAGE.search(words)
    at = context.with_files(int(blamed[1]) if blamed else None) if _FILE.search(words) else None
    if at is None or words.startswith(("tools.", "system.", "mcp_servers")):
        return None
    memo = replace(memo, without_files=(*memo.without_files, context.places[at]), counted_to=0)
    if context.is_answered(at):
        memo = replace(memo, thinking_from=context.end)
    elif context.is_from_a_person(at):
        return Stop(
            "failed", f"The last message's attachments are left out. Send another to go on. {said}", memo
        )
    return Retry("leaving out an attachment that the API refused", tries, memo=memo)


def _transient(note: str, tries: Tries, asked: float | None = None) -> Retry:
    backoff = min(0.5 * 2 ** min(tries.errors, 10), _LONGEST_BACKOFF) * random.uniform(0.75, 1)
    return Retry(
        note, replace(tries, errors=tries.errors + 1), backoff if asked is None else max(asked, 0.05)
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            return min(float(headers["retry-after-ms"]) / 1000, 86400)
        value = headers["retry-after"]
        date = email.utils.parsedate_tz(value)
        return min(email.utils.mktime_tz(date) - time.time() if date else float(value), 86400)
    except (KeyError, ValueError):
        return None
