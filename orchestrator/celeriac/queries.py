"""What an app can say about all its runs, and do to them. Each method has an async twin."""

from datetime import date, timedelta
from typing import Any, Literal, TypedDict, Unpack

from celeriac import inputs
from celeriac.errors import InvalidInput
from celeriac.maps.map import Map
from celeriac.options import Labels, Tenant
from celeriac.registry import Registry
from celeriac.runs.run import Run
from celeriac.runs.twins import Work, twins
from celeriac.store.budgets import Budget
from celeriac.store.listing import Filter
from celeriac.store.records import read_status
from celeriac.store.run_store import RunStore, read_export
from celeriac.store.schema import RunDoc
from celeriac.store.tenants import UsageReport

Since = date | timedelta | str


class Which(TypedDict, total=False):
    status: str | None
    agent: str | None
    tenant: Tenant | None
    labels: Labels | None
    since: Since | None


def read_filter(**which: Unpack[Which]) -> Filter:
    if unknown := which.keys() - Which.__annotations__:
        raise TypeError(f"Runs cannot be chosen by {min(unknown)}=. Use {', '.join(Which.__annotations__)}.")
    return Filter(
        agent=which.get("agent"),
        status=read_status(status) if (status := which.get("status")) else None,
        tenant=inputs.check_tenant(which.get("tenant")),
        labels=inputs.check_labels(which.get("labels")),
        since=inputs.read_since(which.get("since")),
    )


class Queries:
    registry: Registry

    @property
    def store(self) -> RunStore:
        return self.registry.store()

    def _handle(self, run: RunDoc) -> Run[Any]:
        return (Map if run.items else Run)(self.registry, run.id, run.agent, run)

    async def _run(self, id: str) -> Run[Any]:
        return self._handle(await self.store.runs.get(inputs.check_id(id)))

    async def _runs(self, *, limit: int = 100, offset: int = 0, **which: Unpack[Which]) -> list[Run[Any]]:
        """Those that need a person first, then the newest."""
        records, _ = await self.store.listing.page(read_filter(**which), offset, limit, counted=False)
        return [self._handle(record) for record in records]

    async def _count(self, **which: Unpack[Which]) -> int:
        return (await self.store.listing.page(read_filter(**which), 0, 0))[1]

    def _import_run(self, exported: str) -> Work[Run[Any]]:
        """Put back what `run.export()` gave. A run that was live comes back paused."""
        inputs.expect(InvalidInput, exported=(exported, str))
        family = read_export(exported)

        async def restore() -> Run[Any]:
            await self.store.import_family(family)
            return await self._run(family[0].run.id)

        return restore()

    async def _prune(
        self,
        *,
        older_than: timedelta | float | str | None = None,
        status: str | None = None,
        tenant: Tenant | None = None,
        labels: Labels | None = None,
    ) -> int:
        """Delete ended runs, with their sub-agents. Returns how many."""
        wanted = read_filter(status=status, tenant=tenant, labels=labels)
        if older_than is None and not (wanted.status or wanted.tags):
            raise InvalidInput("Say which runs to prune: give older_than=, status=, tenant= or labels=.")
        return await self.store.removal.prune(inputs.read_age(older_than or 0), wanted)

    async def _delete(self, *, tenant: Tenant | None = None, labels: Labels | None = None) -> int:
        """As `run.delete()`, for live and ended runs alike. Returns how many."""
        if not (wanted := read_filter(tenant=tenant, labels=labels)).tags:
            raise InvalidInput("Say whose runs to delete: give tenant=, labels= or both.")
        return await self.store.removal.delete_all(wanted)

    async def _usage(
        self, *, tenant: Tenant | None = None, agent: str | None = None, since: Since | None = None
    ) -> UsageReport:
        """Tokens and dollars by day, tenant and agent, from the day of `since` on. They outlive the runs."""
        return await self.store.tenants.usage(inputs.check_tenant(tenant), agent, inputs.read_since(since))

    async def _set_budget(
        self, tenant: Tenant, budget: Budget | None, per: Literal["day", "month"] = "month"
    ) -> None:
        """Its runs pause while it is spent. Days and months are UTC's, and None lifts it."""
        inputs.expect(InvalidInput, budget=(budget, Budget | None))
        if per not in ("day", "month") or not (name := inputs.check_tenant(tenant)):
            raise InvalidInput("Name a tenant, and give per='day' or per='month'.")
        await self.store.tenants.set_budget(name, budget, per)

    run, arun = twins(_run)
    runs, aruns = twins(_runs)
    count, acount = twins(_count)
    import_run, aimport_run = twins(_import_run, reads_files=True)
    prune, aprune = twins(_prune)
    delete, adelete = twins(_delete)
    usage, ausage = twins(_usage)
    set_budget, aset_budget = twins(_set_budget)
