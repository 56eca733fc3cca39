"""What tenants have spent, and their budgets. `lua/tenants.lua` is the other half."""

from collections.abc import Iterable
from datetime import date, timedelta

import msgspec

from celeriac.store import keys, ops
from celeriac.store.budgets import Budget
from celeriac.store.link import Link
from celeriac.store.records import Usage, UsageRow
from celeriac.store.schema import share_of

_DAY = 86400


class UsageReport(list[UsageRow]):
    """Rows by day, tenant and agent, with their sum."""

    @property
    def total(self) -> Usage:
        return Usage(*(sum(getattr(row, name) for row in self) for name in Usage.__struct_fields__))

    @property
    def tokens(self) -> int:
        return self.total.tokens

    @property
    def usd(self) -> float:
        return self.total.usd


class _Tenant(msgspec.Struct):
    name: str


class Tenants:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def set_budget(self, tenant: str, budget: Budget | None, per: str) -> None:
        limits = (budget and budget.limits()) or None
        await self._link.change(
            ops.set_budget(share=share_of(tenant) or "", name=tenant, per=per, budget=limits)
        )

    async def usage(self, tenant: str | None, agent: str | None, since: float) -> UsageReport:
        names = [tenant] if tenant else [None, *await self._names()]
        found = await self._link.read([("HGETALL", keys.usage(share_of(name) or "none")) for name in names])
        rows = []
        for name, pairs in zip(names, found, strict=True):
            for field, doc in zip(pairs[::2], pairs[1::2], strict=True):
                day, _, of_agent = field.decode().partition("|")
                if int(day) >= since // _DAY and agent in (None, of_agent):
                    on = date(1970, 1, 1) + timedelta(int(day))
                    rows.append(UsageRow(**msgspec.json.decode(doc), tenant=name, agent=of_agent, day=on))
        return UsageReport(sorted(rows, key=lambda row: (row.day, row.tenant or "", row.agent)))

    async def _names(self) -> Iterable[str]:
        shares = await self._link.names("HKEYS", keys.tenants())
        docs = await self._link.values([("HGET", keys.tenants(), share) for share in shares])
        return (msgspec.json.decode(doc, type=_Tenant).name for doc in docs)
