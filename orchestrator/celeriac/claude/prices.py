"""What tokens cost."""

import functools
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


_BY_PRICE = {
    Price(4, 20, 0.20): "opus-5-6 opus-5-5",
    Price(5, 25, 0.50): "opus-5 opus-4-8 opus-4-7 opus-4-6 opus-4-5",
    Price(2, 10, 0.10): "sonnet-5-6 sonnet-5-5",
    Price(2, 10, 0.20): "sonnet-5",
    Price(3, 15, 0.30): "sonnet-4-6 sonnet-4-5",
    Price(8, 40, 0.20): "fable-5-2 mythos-5-2",
    Price(10, 50, 0.25): "fable-5-1 mythos-5-1",
    Price(10, 50, 1): "fable-5 mythos-5",
    Price(0.10, 0.50, 0.01, long_prompt=(100_000, 5)): "haiku-5-5",
    Price(1, 5, 0.10): "haiku-4-5",
}
PRICES = {f"claude-{model}": price for price, models in _BY_PRICE.items() for model in models.split()}
_WEB_SEARCH, _FAST, _REGIONAL, _BATCH = 0.01, 2, 1.1, 0.5
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_OWN_MESSAGES = ("message", "fallback_message")
_WRAPPING = re.compile(r"^.*anthropic\.|([@-]\d{8})?(-v\d+(:\d+)?)?$")
Usage = Mapping[str, Any]


@functools.lru_cache
def _bare(model: str) -> str:
    """Partner clouds wrap the id: global.anthropic.claude-opus-5-6, claude-opus-5-6@20261021."""
    return _WRAPPING.sub("", model)


def price_of(model: str, supplied: Mapping[str, Price]) -> Price | None:
    return supplied.get(model) or supplied.get(_bare(model)) or PRICES.get(_bare(model))


def prompt_tokens(usage: Usage) -> int:
    return sum(usage.get(name) or 0 for name in _COUNTS if name != "output_tokens")


def context_tokens(usage: Usage) -> int:
    """The totals add up every step of a server tool's loop, so only the last step tells the size."""
    last = [usage, *(part for part in usage.get("iterations") or () if part.get("type") in _OWN_MESSAGES)][-1]
    return prompt_tokens(last) + (last.get("output_tokens") or 0)


@dataclass(frozen=True)
class Tariff:
    """How the replies to one request are billed."""

    model: str
    supplied: Mapping[str, Price]
    regional: bool = False
    """A partner cloud's endpoint that keeps to one region."""

    def tally(self, usage: Usage, served_by: str) -> dict[str, float]:
        """One reply's usage, in the fields that a run adds up."""
        if not usage:
            return {}
        # The totals leave out compaction, advisors, and models that declined.
        parts = list(usage.get("iterations") or ())
        own = [part for part in parts if part.get("type") in _OWN_MESSAGES]
        if len(own) <= 1:
            parts = [{**usage, "model": served_by}, *(part for part in parts if part not in own)]
        counts: dict[str, float] = {name: sum(part.get(name) or 0 for part in parts) for name in _COUNTS}
        costs = [self._cost(part, usage) for part in parts]
        searches = (usage.get("server_tool_use") or {}).get("web_search_requests") or 0
        counts["usd"] = sum(filter(None, costs)) + searches * _WEB_SEARCH
        return counts | {"turns": 1} | ({"unpriced": 1} if None in costs else {})

    def _cost(self, part: Usage, whole: Usage) -> float | None:
        model = part.get("model") or self.model
        is_advisor = part.get("type") == "advisor_message"
        # A gateway's or a deployment's own name for the model may be what was priced.
        if _bare(model) == _bare(self.model) or not (is_advisor or price_of(model, self.supplied)):
            model = self.model
        if not (price := price_of(model, self.supplied)):
            return None
        fresh, output, read, written = (part.get(name) or 0 for name in _COUNTS)
        for_an_hour = (part.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
        write_5m = price.input * 1.25 if price.cache_write_5m is None else price.cache_write_5m
        write_1h = price.input * 2 if price.cache_write_1h is None else price.cache_write_1h
        cost: float = fresh * price.input + output * price.output + read * price.cache_read
        cost += (written - for_an_hour) * write_5m + for_an_hour * write_1h
        if price.long_prompt and prompt_tokens(part) > price.long_prompt[0]:
            cost *= price.long_prompt[1]
        if whole.get("speed") == "fast" and not is_advisor:
            cost *= _FAST
        if whole.get("inference_geo") == "us" or (self.regional and model not in self.supplied):
            cost *= _REGIONAL
        return cost * (_BATCH if whole.get("service_tier") == "batch" else 1) / 1e6
