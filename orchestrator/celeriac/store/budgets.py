"""What a run may spend, and resuming it with more. `lua/budget.lua` holds runs to it."""

from dataclasses import dataclass

from celeriac import inputs
from celeriac.errors import Conflict, InvalidInput
from celeriac.store import ops
from celeriac.store.link import Link
from celeriac.store.schema import request_id
from celeriac_workers.engine.op import Refused


@dataclass(frozen=True)
class Budget:
    """Limits for a run and its sub-agents together. None keeps the default; `math.inf` lifts it."""

    usd: float | None = None
    tokens: float | None = None
    turns: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not (isinstance(limit, int | float) and limit > 0):
                raise InvalidInput(f"Budget({name}={limit!r}) is no limit. Give a number above zero.")

    def limits(self) -> dict[str, float]:
        return {name: min(limit, 1e18) for name, limit in vars(self).items() if limit is not None}


DEFAULT_BUDGET = Budget(tokens=50_000_000, turns=1000)
_NOT_RESUMED = {
    "done": "is done, so there is nothing to resume. send() continues it",
    "cancelled": "is cancelled, so there is nothing to resume. send() continues it",
    "cancelling": "is being cancelled. Wait until it has stopped",
    "map": "is done, and has no failed item to retry",
    "program": "is a program that has ended. Its parent was told, and can write another",
}


class Budgets:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def resume(self, run_id: str, budget: Budget | None, once: str | None = None) -> None:
        inputs.expect(InvalidInput, budget=(budget, Budget | None))
        try:
            await self._link.change(
                ops.resume(id=run_id, request=request_id(once), budget=budget.limits() if budget else {})
            )
        except Refused as refusal:
            if why := _NOT_RESUMED.get(refusal.why):
                raise Conflict(f"Run {run_id} {why}.") from None
            raise InvalidInput(
                f"Run {run_id} uses a model with no known price. Set a budget in tokens or turns."
            ) from None
