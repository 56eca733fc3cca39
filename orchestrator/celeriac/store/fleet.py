"""Workers, queues and counters."""

from collections import Counter
from typing import NamedTuple

import msgspec

from celeriac.store import keys
from celeriac.store.link import Link
from celeriac_workers.engine import keys as engine_keys
from celeriac_workers.engine import ops
from celeriac_workers.engine.server import Server


class Worker(msgspec.Struct):
    worker: str
    queues: list[str] = []
    tools: list[str] = []
    agents: list[str] = []
    has_key: bool | None = None
    """None on a worker that takes no turns."""


class QueueLoad(NamedTuple):
    depth: int
    """Jobs that wait for a free slot, whether their message is out or not."""
    oldest_seconds: float
    unsent: int
    """Those of them that are held back in Redis, which the broker does not know of."""


class Fleet:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def server(self) -> Server:
        return await self._link.client.inspect()

    async def refused_commands(self) -> list[str]:
        return await self._link.client.refused_commands()

    async def workers(self) -> list[Worker]:
        listed = (
            msgspec.json.decode(about, type=Worker) for about in (await self._link.call(ops.fleet())).about
        )
        by_name = {worker.worker: worker for worker in listed}  # A prefork worker reports once per process.
        return [by_name[name] for name in sorted(by_name)]

    async def queues(self) -> list[str]:
        """Those that runs have used."""
        return await self._link.names("HKEYS", engine_keys.queues())

    def queue_name(self, queue: str) -> str:
        """As the user named it, without the app's name that it carries in Redis."""
        return queue.removeprefix(f"{self._link.client.app_name}.")

    async def load_on(self, queue: str) -> QueueLoad:
        sent = engine_keys.sent(queue)
        [count], oldest, rounds = await self._link.snapshot(
            ("ZCARD", sent),
            ("ZRANGE", sent, 0, 0, "WITHSCORES"),
            ("ZRANGE", engine_keys.backlogs(queue), 0, -1),
        )
        age = (self._link.now - float(oldest[1])) / 1000 if oldest else 0
        behind = await self._link.values(
            [
                ("ZCARD", engine_keys.line(line))
                for line in (f"share:{queue}", *(f"window:{r.decode()}:{queue}" for r in rounds))
            ]
        )
        return QueueLoad(int(count) + sum(map(int, behind)), age, sum(map(int, behind)))

    async def holders(self, line: str) -> list[str]:
        """The first few jobs that hold the limit whose line this is."""
        found = await self._link.names("ZRANGE", engine_keys.taken(line.removeprefix("limit:")), 0, 2)
        claims = [
            ("HGET", engine_keys.claims(token.partition(":")[0]), token) for token in found if ":" in token
        ]
        claimed = [held.decode().partition(" ")[0] for held in await self._link.values(claims) if held]
        return [holder for holder in found if ":" not in holder] + claimed

    async def counters(self) -> "Counters":
        found = await self._link.snapshot(
            *(("HGETALL", key) for key in (keys.metrics(), *(keys.hour(str(hour)) for hour in range(24))))
        )
        counters = Counters(Counter(), {}, self._link.now // 3_600_000)
        for pairs in found:
            counts = {
                name.decode(): float(amount) for name, amount in zip(pairs[::2], pairs[1::2], strict=True)
            }
            hour = int(counts.pop("hour", 0))
            named = {
                (name, part, label): amount
                for field, amount in counts.items()
                for name, part, label in [field.split("|", 2)]
            }
            counters.totals.update(named)
            if hour > counters.this_hour - 24:
                counters.by_hour[hour] = named
        return counters


class Counters(NamedTuple):
    """By metric, part and label."""

    totals: Counter[tuple[str, str, str]]
    by_hour: dict[int, dict[tuple[str, str, str], float]]
    """The last day's, by hours since 1970."""
    this_hour: int
