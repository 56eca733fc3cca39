"""Figures and outcomes, as people type them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from celeriac.errors import InvalidInput
from celeriac.store.budgets import Budget
from celeriac.store.run_store import RunStore
from celeriac.views.format import amount
from celeriac_workers.text import STRICT_JSON

_FIGURE = re.compile(
    r"(?:us)?\$?([\d.,]*\d(?:e\d+)?)(k|m|million|thousand)?(?:\$|usd|dollars?|tokens?|turns?)?"
)
_NO_LIMIT = ("inf", "none", "nolimit", "unlimited")


def figure(name: str, typed: str) -> float:
    text = re.sub(r"[\s_']", "", typed.lower())
    if text in _NO_LIMIT:
        return math.inf
    found = _FIGURE.fullmatch(text)
    digits = found[1] if found else ""
    if re.fullmatch(r"[1-9]\d{0,2}\.000", digits) or (
        name != "usd" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text)
    ):
        raise InvalidInput(
            f"Is {typed!r} in thousands? Write {digits.replace('.', '')}, or leave out the decimals."
        )
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2}(\.\d{3}){2,}|[\d.]*,\d+", digits):
        digits = digits.replace(".", "").replace(",", ".")
    if not (found and re.fullmatch(r"\d*\.?\d+(e\d{1,2})?", digits) and float(digits)):
        raise InvalidInput(
            f"The budget in {name} must be a number above zero, such as 1,000 or 2.5M, and is {typed!r}."
        )
    return float(digits) * {"k": 1e3, "t": 1e3, "m": 1e6}.get((found[2] or " ")[0], 1)


async def budget_to_resume(store: RunStore, run_id: str, typed: Mapping[str, str | None]) -> Budget:
    """Refuses one under which the run would only pause again."""
    budget = Budget(**{name: figure(name, text) for name, text in typed.items() if text and text.strip()})
    run = await store.runs.get(run_id)
    limits = run.budget | budget.limits()
    while run.status in ("paused", "failed"):
        for name, limit in limits.items():
            if (spent := getattr(run.usage, name)) >= limit:
                whose = "This run" if run.id == run_id else f"The run above it, {run.id},"
                raise InvalidInput(
                    f"{whose} has spent {amount(name, spent)}. Give it a budget of more than that."
                )
        if not run.parent:
            break
        run = await store.runs.get(run.parent)
        limits = run.budget
    return budget


def outcome(typed: str) -> Any:
    """JSON if it is JSON, and else text."""
    text = typed.strip()
    if not text:
        raise InvalidInput("Give the outcome: text, or JSON.")
    try:
        return STRICT_JSON.decode(text)
    except (ValueError, RecursionError) as error:
        if re.match(r"""\{|\[\s*[\[{"'\d]""", text):
            raise InvalidInput(
                f"That looks like JSON, and is not ({error}). Mend it, or put it in quotes."
            ) from None
        return text


def read_labels(pairs: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in filter(str.strip, pairs):
        name, has_value, value = pair.partition("=")
        if not (name.strip() and has_value):
            raise InvalidInput(f"{pair.strip()!r} is no label. Write it as name=value.")
        if labels.setdefault(name.strip(), value.strip()) != value.strip():
            raise InvalidInput(f"The label {name.strip()!r} is given twice. A run has one value for it.")
    return labels
