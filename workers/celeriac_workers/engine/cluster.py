"""Redis Cluster. An app lives in one slot, so all there is to do is to find that slot's owner."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from redis.asyncio.connection import AbstractConnection
from redis.crc import key_slot
from redis.exceptions import AskError, ClusterDownError, ResponseError, TryAgainError

from celeriac_workers.engine.wire import ask, closing

Address = tuple[str, int]
_TO_ANSWER = 2.0


def is_redirection(error: Exception) -> bool:
    """Older versions of redis-py leave these as plain errors."""
    return isinstance(error, AskError | TryAgainError | ClusterDownError) or bool(
        re.match("(MOVED|ASK|TRYAGAIN|CLUSTERDOWN|READONLY) ", str(error))
    )


async def keeps_slots_apart(connection: AbstractConnection) -> bool:
    """True of a cluster, and also of a proxy that hides one."""
    try:
        await ask(connection, "EVAL", "return 1", 2, "celeriac:a", "celeriac:b")
    except ResponseError as error:
        return "slot" in str(error).lower() or is_redirection(error)
    return False


class Cluster:
    """Any node knows the owner. So all that have been heard of are remembered, for when one is gone."""

    def __init__(self, app_name: str, nodes: list[Address]) -> None:
        self._slot, self._nodes = key_slot(app_name.encode()), dict.fromkeys(nodes)

    async def owner(self, connect: Callable[[Address], Awaitable[AbstractConnection]]) -> Address:
        """Asks one node. If that fails, the next call asks another."""
        asked = next(iter(self._nodes))
        self.doubt()  # Until it has answered.
        async with asyncio.timeout(_TO_ANSWER), closing(await connect(asked)) as connection:
            try:
                ranges = await ask(connection, "CLUSTER", "SLOTS")
            except ResponseError:  # A proxy, which does the finding itself.
                return asked
        owner = asked
        for first, last, *nodes in ranges:
            # A node that does not know its own address leaves it empty.
            addresses = [((host or b"").decode() or asked[0], port) for host, port, *_ in nodes]
            self._nodes.update(dict.fromkeys(addresses))
            if first <= self._slot <= last:
                owner = addresses[0]
        self._nodes = {asked: None} | self._nodes
        return owner

    def doubt(self) -> None:
        """Ask another node next. One that names an owner which does not answer may be cut off."""
        first = next(iter(self._nodes))
        self._nodes[first] = self._nodes.pop(first)
