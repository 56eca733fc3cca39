"""What tokens cost."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Price:
    """US dollars per million tokens. Cache writes default to 1.25 and 2 times the input price."""

    input: float
    output: float
    cache_read: float
    cache_write_5m: float | None = None
    cache_write_1h: float | None = None
    long_prompt: tuple[int, float] | None = None
    """Past so many prompt tokens, everything costs so many times more."""


PRICES = {
    "claude-opus-5-6": Price(4, 20, 0.20),
    "claude-sonnet-5-6": Price(2, 10, 0.10),
    "claude-opus-5-5": Price(4, 20, 0.20),
    # Its read price is not published; this is the dearest ratio among the others.
    "claude-fable-5-2": Price(8, 40, 0.80),
    "claude-haiku-5-5": Price(0.10, 0.50, 0.01, long_prompt=(100_000, 5)),
}
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def price_of(model: str, supplied: Mapping[str, Price]) -> Price | None:
    # Partner clouds wrap the id: global.anthropic.claude-opus-5-6, claude-opus-5-6@20261021.
    bare = re.sub(r"^.*anthropic\.|([@-]\d{8})?(-v\d+(:\d+)?)?$", "", model)
    return supplied.get(model) or supplied.get(bare) or PRICES.get(bare)


def prompt_tokens(usage: Mapping[str, Any]) -> int:
    return sum(usage.get(name) or 0 for name in _COUNTS if name != "output_tokens")


def tally(usage: Mapping[str, Any], price: Price | None) -> dict[str, float]:
    """One reply's usage, in the fields that a run adds up. The API counts compaction apart."""
    if not usage:
        return {}
    parts = [usage, *(part for part in usage.get("iterations") or () if part.get("type") == "compaction")]
    counts: dict[str, float] = {name: sum(part.get(name) or 0 for part in parts) for name in _COUNTS}
    cost = {"usd": sum(_cost(part, price) for part in parts)} if price else {"unpriced": 1}
    return counts | cost | {"turns": 1}


def _cost(usage: Mapping[str, Any], price: Price) -> float:
    fresh, output, read, written = (usage.get(name) or 0 for name in _COUNTS)
    for_an_hour = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
    write_5m = price.input * 1.25 if price.cache_write_5m is None else price.cache_write_5m
    write_1h = price.input * 2 if price.cache_write_1h is None else price.cache_write_1h
    cost: float = fresh * price.input + output * price.output + read * price.cache_read
    cost += (written - for_an_hour) * write_5m + for_an_hour * write_1h
    if price.long_prompt and prompt_tokens(usage) > price.long_prompt[0]:
        cost *= price.long_prompt[1]
    return cost / 1e6
