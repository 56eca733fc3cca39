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
            if refusal.why == "ended":
                raise Conflict(
                    f"Run {run_id} is {refusal.detail}, so there is nothing to resume. send() continues it."
                ) from None
            raise InvalidInput(
                f"Run {run_id} uses a model with no known price. Set a budget in tokens or turns."
            ) from None
