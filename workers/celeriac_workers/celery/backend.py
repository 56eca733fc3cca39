"""The chord backend of our tasks. It keeps no task results: a round in Redis is the chord's state."""

from typing import Any

from celery import states
from celery.backends.base import DisabledBackend

from celeriac_workers.engine.verdicts import Lost, Verdict


class CallFailed(Exception):
    """Marks the task as failed in Flower. The message and the traceback are stored with the run."""

    def __init__(self, label: str, verdict: Verdict | None = None) -> None:
        super().__init__(label)
        self.verdict = verdict

    def __reduce__(self) -> tuple[Any, ...]:
        return CallFailed, self.args  # The verdict stays in the process that ran the call.


class RoundBackend(DisabledBackend):
    def apply_chord(self, header_result_args: tuple[str, Any], body: Any, **_: Any) -> None:
        """Open the round, with these members and this body."""
        round_id, header = header_result_args
        draft, members = body.draft, [(signature.member, signature.input) for signature in header]
        draft.claim.claimant.open_round(draft.claim, round_id, body.member, members, draft.early)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        """Record a member's outcome and count the chord down, in one step. The last one sends the body."""
        # A worker's main process also calls this, for a task that it never ran or has lost.
        if attempt := getattr(request, "attempt", None):
            verdict = result.verdict if isinstance(result, CallFailed) else result
            attempt.report(verdict if isinstance(verdict, Verdict) else Lost(), request.chord)

    def get_state(self, task_id: str) -> str:
        return str(states.STARTED)  # Asked on revoke. The run, not this backend, knows more.
