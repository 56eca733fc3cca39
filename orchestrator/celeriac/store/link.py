"""How the parts of `RunStore` reach Redis. Everything here runs on the engine loop."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from celeriac.errors import NotFound
from celeriac_workers.celery.connections import Connections
from celeriac_workers.engine import ops
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.op import Op, Refused
from celeriac_workers.engine.ops import Command

T = TypeVar("T")
_COMMANDS_AT_ONCE = 1000


def no_run(run_id: str) -> NotFound:
    return NotFound(
        f"There is no run {run_id!r}. It may be pruned, or under another app name, Redis or history."
    )


def gone() -> NotFound:
    return NotFound("The run was pruned, or part of its data is missing from Redis.")


class Link:
    """A `patient` one waits through an outage. `usable` returns once stored data is in today's format."""

    def __init__(
        self,
        connections: Connections,
        patient: bool,
        usable: Callable[[bool], Awaitable[None]] | None = None,
        prefix: str | None = None,
    ) -> None:
        self._prefix = prefix
        self.connections, self.client, self.patient, self._usable = (
            connections,
            connections.client,
            patient,
            usable,
        )
        self.bring_back: Callable[[str], Awaitable[bool]] | None = None
        """Asked for a run that Redis lacks. True if it has it now."""
        self.now = 0
        """Redis's clock at the last read."""

    async def wait_until_usable(self) -> None:
        if self._usable:
            await self._usable(self.patient)
            self._usable = None

    async def call(self, op: Op[T], client: OpClient | None = None) -> T:
        if self._usable:
            await self.wait_until_usable()
        try:
            return await (client or self.client).call(op, self.patient)
        except Refused as refusal:
            if refusal.why != "missing":
                raise
            missing = refusal.detail
        if not (self.bring_back and await self.bring_back(missing)):
            raise no_run(missing)
        return await self.call(op, client)

    async def change(self, op: Op[T]) -> T:
        """Also waits for the replicas, and for all that follows from it: the caller may exit right after."""
        client = await self.connections.replicas.client(self.patient)
        try:
            return await self.call(op, client)
        finally:
            await client.finish_chores()
            await self.connections.broker.flush()

    async def snapshot(self, *commands: Command) -> list[list[bytes]]:
        """As of one moment, so keep it small."""
        return await self.read(commands, together=len(commands))

    async def read(
        self, commands: Sequence[Command], cut: int | None = None, together: int = 1
    ) -> list[list[bytes]]:
        """In as many steps as it takes. Each command gives a list, and a missing value is empty."""
        results: list[list[bytes]] = []
        while len(results) < len(commands):
            some = list(commands[len(results) : len(results) + max(together, _COMMANDS_AT_ONCE)])
            answer = await self.call(ops.read(commands=some, together=together, cut=cut, prefix=self._prefix))
            self.now, at = answer.now, 0
            for count in answer.counts:
                results.append(answer.found[at : at + count])
                at += count
        return results

    async def values(self, commands: Sequence[Command], cut: int | None = None) -> list[bytes]:
        """What all the commands give, as one list."""
        return [value for found in await self.read(commands, cut) for value in found]

    async def value(self, *command: str | int) -> bytes:
        return (await self.values([command]))[0]

    async def names(self, *command: str | int) -> list[str]:
        return [name.decode() for name in await self.values([command])]

    async def keys(self) -> set[str]:
        found = await self.call(ops.scan(cursor="0", prefix=self._prefix))
        keys = set(found.keys)
        while found.cursor != "0":
            found = await self.call(ops.scan(cursor=found.cursor, prefix=self._prefix))
            keys.update(found.keys)
        return keys

    async def items(self, key: str, first: int, end: int | None = None, at_once: int = 1000) -> list[bytes]:
        """A list from `first` up to `end`. The larger its items may be, the fewer are read `at_once`."""
        end = int(await self.value("LLEN", key)) if end is None else end
        return await self.values(
            [("LRANGE", key, at, min(at + at_once, end) - 1) for at in range(first, end, at_once)]
        )
