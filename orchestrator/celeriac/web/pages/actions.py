"""What the buttons of a run's page do. Each is safe to repeat."""

import asyncio

from celeriac import inputs, prompting
from celeriac.builtins.sleep import WAKING
from celeriac.errors import CeleriacError, Conflict, InvalidInput
from celeriac.store.approvals import DecisionKind
from celeriac.views import typed
from celeriac.web.base import Page


async def act(page: Page, run_id: str) -> None:
    store, text = page.app.store, page.text("text").replace("\r\n", "\n")
    once = page.text("once") or None  # The browser keeps it until it has heard that the form went through.
    match page.text("action"):
        case "approved":
            await _decide(page, run_id, "approved")
        case "denied":
            await _decide(page, run_id, "denied", reason=text)
        case "cancelled":
            await _decide(page, run_id, "cancelled")
        case "completed":
            await _decide(page, run_id, "completed", value=typed.outcome(text))
        case "woken":
            await _decide(page, run_id, "completed", value=WAKING)
        case "send":
            await store.runs.send(run_id, prompting.to_blocks(text), once)
        case "cancel":
            await store.runs.cancel(run_id, page.user, once)
        case "resume":
            figures = {name: page.text(name) for name in ("usd", "tokens", "turns")}
            await store.budgets.resume(run_id, await typed.budget_to_resume(store, run_id, figures), once)
        case unknown:
            raise InvalidInput(f"There is no action {unknown!r}.")


async def _decide(
    page: Page, run_id: str, decision: DecisionKind, reason: str | None = None, value: object = None
) -> None:
    calls = page.get_body_arguments("call")
    if not calls:
        raise InvalidInput("Select the calls to decide.")
    outcome = inputs.encode_value(value, "The outcome") if decision == "completed" else (b"", b"")
    deciding = (
        page.app.store.approvals.decide(run_id, call, decision, page.user, reason, outcome) for call in calls
    )
    errors = [error for error in await asyncio.gather(*deciding, return_exceptions=True) if error]
    if errors and len(errors) < len(calls) and isinstance(errors[0], CeleriacError):
        raise Conflict(f"{len(calls) - len(errors)} of {len(calls)} were {decision}. {errors[0]}")
    if errors:
        raise errors[0]
