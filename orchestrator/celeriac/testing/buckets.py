"""The API's rate limits: for each key and model, a token bucket per measure, which fills in a minute."""

import math
import time
from collections.abc import Mapping

from celeriac.testing.script import Error


class Buckets:
    """`per_minute` has any of `requests`, `input-tokens` and `output-tokens`. They begin `filled` so far."""

    def __init__(self, per_minute: Mapping[str, int], filled: float = 1) -> None:
        self.per_minute, self._filled = per_minute, filled
        self.refused = 0
        self.taken = dict.fromkeys(per_minute, 0)
        self._levels: dict[object, tuple[dict[str, float], float]] = {}

    def _refill(self, account: object) -> dict[str, float]:
        now, limits = time.monotonic(), self.per_minute
        levels, at = self._levels.get(account) or (
            {name: limits[name] * self._filled for name in limits},
            now,
        )
        levels = {name: min(levels[name] + limits[name] * (now - at) / 60, limits[name]) for name in limits}
        self._levels[account] = levels, now
        return levels

    def admit(self, account: object, input_tokens: int) -> Error | None:
        """Output counts as it is written, so a request needs only some left."""
        levels, needs = (
            self._refill(account),
            {"requests": 1, "input-tokens": input_tokens, "output-tokens": 1},
        )
        wait = max((needs[name] - levels[name]) * 60 / self.per_minute[name] for name in levels)
        if wait > 0:
            self.refused += 1
            headers = self.headers(account) | {"retry-after": str(math.ceil(wait))}
            return Error(
                429, "rate_limit_error", "This request would exceed your rate limit.", headers=headers
            )
        self.take(account, needs | {"output-tokens": 0})
        return None

    def take(self, account: object, amounts: Mapping[str, int]) -> None:
        levels = self._refill(account)
        for name in levels.keys() & amounts.keys():
            levels[name] -= amounts[name]
            self.taken[name] += amounts[name]

    def headers(self, account: object) -> dict[str, str]:
        found = {}
        for name, level in self._refill(account).items():
            left = math.floor(level) if name == "requests" else int(round(level, -3))  # As the API rounds it.
            found[f"anthropic-ratelimit-{name}-limit"] = str(self.per_minute[name])
            found[f"anthropic-ratelimit-{name}-remaining"] = str(max(left, 0))
        return found
