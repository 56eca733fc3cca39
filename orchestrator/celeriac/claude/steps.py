"""What to do after a reply: a table from stop reasons to steps. It performs nothing."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from celeriac.claude.context import Memo
from celeriac.claude.facts import Feature
from celeriac.claude.reply import Reply
from celeriac.claude.request import Request, Tries, choose_cut
from celeriac_workers.text import dump

MOST_DISCARDS = 3
MOST_PAUSES = 20
_DROPPED = "The earlier part no longer fitted, and no summary could be had. It began:\n\n"


@dataclass(frozen=True)
class Keep:
    """Store the reply, then run its calls, ask again, finish, or fail for `reason`."""

    then: Literal["call", "ask", "finish", "fail"]
    reason: str | None = None


@dataclass(frozen=True)
class Compact:
    """Store this summary, and ask again."""

    message: bytes
    memo: Memo


@dataclass(frozen=True)
class Retry:
    """Discard the reply and take the turn again."""

    note: str
    tries: Tries
    delay: float = 0
    slows_account: bool = False
    memo: Memo | None = None


@dataclass(frozen=True)
class Stop:
    status: Literal["paused", "failed"]
    reason: str
    memo: Memo | None = None


class HandIn:
    """The request goes into a batch, and the turn is taken again with the result."""


Step = Keep | Compact | Retry | Stop | HandIn


def after_reply(reply: Reply, request: Request, tries: Tries) -> Step:
    calls = reply.of_type("tool_use")
    match reply.stop_reason:
        case "model_context_window_exceeded":
            return too_long(request, tries, "The reply overran the window.")
        case None | "server_timeout" if not request.cut or tries.discards < MOST_DISCARDS:
            return discard(f"the reply ended early (stop reason: {reply.stop_reason})", tries)
        case _ if request.cut:
            return _after_summary(reply, request, tries)
        case "refusal":
            details = reply.stop.get("stop_details") or {}
            said = ": ".join(filter(None, [details.get("category"), details.get("explanation")]))
            return Stop("failed", f"Claude refused ({said or 'no reason given'}). Send a changed request.")
        case "max_tokens":
            limit = request.body["max_tokens"]
            if request.may_grow and tries.discards < MOST_DISCARDS:
                return discard(
                    f"the reply was cut off at max_tokens={limit}", replace(tries, max_tokens=limit * 2)
                )
            reason = f"The reply was cut off at max_tokens={limit}. Resume to ask for a shorter one."
            return (
                Keep("fail", f"{reason} Its text is in messages().")
                if reply.text.strip()
                else Stop("failed", reason)
            )
        case "schema_enforcement_failed":
            return discard("the reply did not fit its schema", tries)
        case "tool_use" if not reply.malformed and calls and _well_formed(calls):
            return Keep("call")
        case "end_turn" | "stop_sequence" if not calls:
            return Keep("finish")
        case "pause_turn" | "compaction" if not calls:
            stuck = Stop("paused", f"Claude paused its turn {MOST_PAUSES} times in a row. Resume to go on.")
            return stuck if request.context.memo.pauses >= MOST_PAUSES else Keep("ask")
        case "tool_use" | "end_turn" | "stop_sequence" | "pause_turn" | "compaction":
            return discard("the reply's tool calls were malformed", tries)
    return Stop("failed", f"The reply has an unknown stop reason, {reply.stop_reason!r}. Upgrade Celeriac.")


def _well_formed(calls: list[dict[str, Any]]) -> bool:
    ids = {call.get("id") for call in calls}
    return len(ids) == len(calls) and all(ids) and all(isinstance(call.get("input"), dict) for call in calls)


def discard(problem: str, tries: Tries) -> Retry | Stop:
    if tries.discards >= MOST_DISCARDS:
        return Stop("failed", f"After {tries.discards + 1} attempts, {problem}.")
    return Retry(problem, replace(tries, discards=tries.discards + 1), 0.1 * tries.discards)


def _after_summary(reply: Reply, request: Request, tries: Tries) -> Step:
    if reply.has_summary and reply.stop_reason == "compaction":
        return Compact(reply.message(), request.context.after_summary(request.cut or 0, signed=True))
    if reply.stop_reason == "end_turn" and reply.answer.strip():
        return _own_summary(request, reply.answer)
    return no_summary(request, tries)


def _own_summary(request: Request, text: str) -> Compact:
    message = dump({"role": "assistant", "content": [{"type": "compaction", "content": text}]})
    return Compact(message, request.context.after_summary(request.cut or 0, signed=False))


def no_summary(request: Request, tries: Tries) -> Step:
    """Go on as it is, if that may fit. Otherwise ask in plain words, and at last drop the oldest part."""
    if not tries.too_long:
        return Retry("going on without a summary", replace(tries, no_summary=True, discards=0))
    if Feature.SUMMARIZE in request.uses:
        return Retry("compacting", replace(tries, guessed=(Feature.SUMMARIZE,), no_summary=True, discards=0))
    return _own_summary(request, _DROPPED + request.context.opening().removeprefix(_DROPPED))


def too_long(request: Request, tries: Tries, said: str) -> Step:
    context, memo = request.context, request.context.memo
    if not request.may_compact:
        return Stop(
            "failed", f"The conversation is too long, and context_management= is yours to set. {said}"
        )
    if request.cut:
        if request.cut == context.cuts()[0]:
            return no_summary(request, replace(tries, too_long=True))
        halvings = next(n for n in range(64) if (choose_cut(context, n) or 0) < request.cut)
        return Retry("compacting", replace(tries, too_long=True, halvings=halvings))
    if context.cuts():
        return Retry("compacting", replace(tries, too_long=True))
    unanswered = [at for at in range(len(context.places)) if not context.is_answered(at)]
    if not (whole := [at for at in unanswered if context.places[at] not in memo.clipped]):
        return Stop("failed", f"The conversation does not fit the model and cannot be compacted. {said}")
    at = max(whole, key=lambda at: len(context.messages[at]))
    memo = replace(memo, clipped=(*memo.clipped, context.places[at]), counted_to=0)
    if context.is_from_a_person(at, text_too=True):
        return Stop("failed", f"The last message does not fit the model. Send a shorter one. {said}", memo)
    return Retry("cutting the results that do not fit", tries, memo=memo)
