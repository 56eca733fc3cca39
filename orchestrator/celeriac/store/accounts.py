"""What the fleet knows of the API's models and limits. `lua/accounts.lua` is the other half."""

import contextlib
from collections.abc import Mapping

import msgspec

from celeriac.claude.facts import UNKNOWN, Facts
from celeriac.store import ops
from celeriac.store.link import Link
from celeriac.store.turns import TurnClaim

_OUTPUT_GUESS = 1000


class Accounts:
    def __init__(self, link: Link) -> None:
        self._link = link

    def facts(self, claim: TurnClaim, address: str) -> Facts:
        stored = claim.grant.facts.get(address)
        return msgspec.json.decode(stored, type=Facts) if stored else UNKNOWN

    def learn(self, claim: TurnClaim, model: str, address: str, shown: Facts) -> None:
        facts = msgspec.json.encode(self.facts(claim, address) | shown).decode()
        self._link.client.send(ops.learn(model=model, address=address, facts=facts))

    async def enter(self, claim: TurnClaim, account: str) -> bool:
        """Whether the turn may send now. If not, it waits in Redis, and its claim is settled."""
        return await self._link.call(ops.enter_account(claim=claim.ref, account=account))

    def observe(
        self, claim: TurnClaim, model: str, account: str, headers: Mapping[str, str] | None, size: int
    ) -> None:
        """The headers of the reply to a request of `size` bytes, or None if none came."""
        limits = {}
        for name, kind, guess in (
            ("requests", "requests", 1),
            ("input", "input-tokens", size / 4),
            ("output", "output-tokens", _OUTPUT_GUESS),
        ):
            with contextlib.suppress(KeyError, ValueError):
                limit, left = (
                    int((headers or {})[f"anthropic-ratelimit-{kind}-{part}"])
                    for part in ("limit", "remaining")
                )
                if limit > 0:
                    limits[name] = ops.Bucket(limit, left, guess)
        self._link.client.send(
            ops.observe(
                claim=claim.ref, model=model, account=account, answered=headers is not None, limits=limits
            )
        )

    async def cool_down(self, claim: TurnClaim, model: str, account: str, delay: float) -> None:
        await self._link.call(ops.cool_down(claim=claim.ref, model=model, account=account, delay=delay))
