"""The way in to stored runs. Its methods run on the engine loop."""

import msgspec

from celeriac.errors import InvalidInput
from celeriac.store import export_format, imports
from celeriac.store.accounts import Accounts
from celeriac.store.approvals import Approvals
from celeriac.store.audit.audit import Audit
from celeriac.store.batches import Batches
from celeriac.store.budgets import Budgets
from celeriac.store.calls import Calls
from celeriac.store.copies import Copies
from celeriac.store.export_format import ExportedRun
from celeriac.store.exports import Exports
from celeriac.store.fleet import Fleet
from celeriac.store.format1 import exports as format1_exports
from celeriac.store.format1.migration import Migration
from celeriac.store.imports import Imports
from celeriac.store.link import Link
from celeriac.store.listing import Listing
from celeriac.store.maps import Maps
from celeriac.store.removal import Removal
from celeriac.store.runs import Runs, Start
from celeriac.store.tenants import Tenants
from celeriac.store.turns import Turns
from celeriac_workers.celery.connections import Connections
from celeriac_workers.engine import ops as engine_ops
from celeriac_workers.engine.schema import Member

_IMPORTED = (
    "It was imported while live, and the original may have gone on. "
    "Check what its tools have done, then resume it."
)


class RunStore:
    """Requests raise once Redis has been away for a few seconds. Those of `patient` wait for it."""

    def __init__(self, connections: Connections, impatient: "RunStore | None" = None) -> None:
        self.connections = connections
        self._migration: Migration = impatient._migration if impatient else Migration(connections)
        self.link = link = Link(connections, impatient is not None, self._migration.wait_until_done)
        self.runs, self.calls, self.fleet = Runs(link), Calls(link), Fleet(link)
        self.turns, self.maps, self.batches = Turns(link, self.runs), Maps(link, self.runs), Batches(link)
        self.approvals, self.budgets = Approvals(link, self.runs, self.calls, self.maps), Budgets(link)
        self.exports, self.imports = Exports(link, self.runs, self.calls), Imports(link)
        self.accounts, self.audit = Accounts(link), Audit(link)
        self.listing = Listing(link, self.runs)
        self.removal, self.tenants = Removal(link, self.runs, self.listing), Tenants(link)
        self.copies = Copies(link)
        self.patient: RunStore = self if impatient else self._make_patient()

    def _make_patient(self) -> "RunStore":
        return RunStore(self.connections, self)

    @property
    def now(self) -> int:
        """Redis's clock at the last read."""
        return self.link.now

    async def wait_until_usable(self) -> None:
        await self.link.wait_until_usable()

    async def schedule(self, round_id: str, scope: str, job: Member, given: bytes, delay: float) -> None:
        """A job that stands alone. The same `round_id` twice makes one."""
        request = engine_ops.open_alone(round=round_id, scope=scope, member=job, input=given, delay=delay)
        await Link(self.connections, self.link.patient).change(request)

    async def start(self, start: Start) -> None:
        if not await self._migration.start_meanwhile(start, self.link.patient):
            await self.runs.start(start)

    async def import_family(self, family: list[ExportedRun]) -> None:
        await self.imports.restore(family)


def read_export(text: str) -> list[ExportedRun]:
    """In any format. Live runs come out paused."""
    lines = [line for line in text.removeprefix("\ufeff").split("\n") if line.strip()] or [""]
    try:
        header = msgspec.json.decode(lines[0], type=export_format.Header)
        if header.format != export_format.FORMAT or not 0 < header.runs == len(lines) - 1:
            raise ValueError(f"it holds {len(lines) - 1} of {header.runs} runs")
        if header.version == 1:
            family = format1_exports.read(lines[1:])
        elif header.version == export_format.VERSION:
            family = list(map(msgspec.json.Decoder(ExportedRun).decode, lines[1:]))
        else:
            raise InvalidInput(f"This export is in format {header.version}. Upgrade Celeriac to read it.")
        imports.check(family)
    except InvalidInput:
        raise
    except (ValueError, msgspec.DecodeError, LookupError, TypeError) as error:
        raise InvalidInput(f"This is not a whole Celeriac export ({error}). Export the run again.") from error
    for run in family:
        if not run.run.status.has_ended:
            run.run.paused, run.run.quarantined = _IMPORTED, True
    return family
