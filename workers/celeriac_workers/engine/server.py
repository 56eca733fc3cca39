"""What kind of Redis this is, and whether runs are safe on it."""

import contextlib
import re
from dataclasses import dataclass

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import BusyLoadingError, NoPermissionError, OutOfMemoryError, ResponseError

from celeriac_workers.engine.wire import ask

_REFUSED = re.compile("unknown command|not allowed|not supported|unsupported|disabled", re.IGNORECASE)
NEEDED = ("PUBLISH", "BLMOVE", "SUBSCRIBE")


@dataclass(frozen=True)
class Server:
    info: dict[str, str]
    """Empty if the ACL user may not run INFO."""
    appendfsync: str | None
    """None where CONFIG is hidden, as on most rented servers."""
    node: str | None
    """Its id in its cluster, which outlasts a restart."""
    said_durable: bool

    @classmethod
    async def inspect(cls, connection: AbstractConnection, said_durable: bool = False) -> "Server":
        info, appendfsync, node = {}, None, None
        with contextlib.suppress(ResponseError):
            info = read_info(await ask(connection, "INFO"))
        if info.get("loading") == "1":  # Until it has loaded, it reports its append-only file as off.
            raise BusyLoadingError("Redis is loading its data")
        with contextlib.suppress(ResponseError, IndexError):
            appendfsync = (await ask(connection, "CONFIG", "GET", "appendfsync"))[1].decode()
        if info.get("cluster_enabled") == "1":
            with contextlib.suppress(ResponseError):
                node = (await ask(connection, "CLUSTER", "MYID")).decode()
        return cls(info, appendfsync, node, said_durable)

    @property
    def durable(self) -> bool:
        if self.appendfsync is None:
            return self.said_durable
        return self.info.get("aof_enabled") == "1" and self.appendfsync == "always"

    @property
    def promoted(self) -> bool:
        """It has been a replica since it started, so its data came from a master and not from disk."""
        return int(self.info.get("total_net_repl_input_bytes", 0)) > 0

    def refusal(self) -> str | None:
        version = self.info.get("redis_version", "7")
        if int(version.split(".")[0]) < 7:
            return f"Redis {version} is too old. Use Redis 7 or later, or Valkey."
        policy = self.info.get("maxmemory_policy", "")
        if policy.startswith("allkeys"):
            where = "" if self.appendfsync else " in your service's console"
            return (
                f"Redis has the eviction policy {policy}, which could delete runs. "
                f"Set `maxmemory-policy noeviction`{where}, or use another Redis."
            )
        if self.said_durable and not self.durable:
            return "The URL says durable=true, but this Redis does not sync every write. Leave it out."
        return None

    def warning(self) -> str | None:
        if self.durable:
            return None
        if not self.info:
            return (
                "This Redis user may not run INFO, so persistence, eviction and replicas cannot be "
                "checked. Grant it `+info +config|get`."
            )
        risk = "a restart can lose its last writes; runs that could then repeat a side effect will be paused"
        if self.appendfsync is None:
            return (
                None
                if replicas_to_await(self.info)
                else f"Redis hides its settings and has no replica, so {risk}. Add a replica "
                "with failover in "
                "your service's console. If the service stores every write before it answers, add "
                "`?durable=true` to the URL instead."
            )
        aof = self.info.get("aof_enabled") == "1"
        keeps = f"has appendfsync {self.appendfsync}" if aof else "keeps only snapshots"
        return f"Redis {keeps}, so {risk}. Set `appendonly yes` and `appendfsync always`."


def is_refusal(error: ResponseError) -> bool:
    """Of the command as such, by an ACL or by the service."""
    named = _REFUSED.search(str(error)) and not isinstance(error, OutOfMemoryError)
    return isinstance(error, NoPermissionError) or bool(named)


async def refused_commands(connection: AbstractConnection, meta_key: str) -> list[str]:
    """Tries those that are not part of every request, harmlessly. The connection is of no use afterwards."""
    refused = []
    for command in (
        ("WAIT", 0, 1),
        ("PUBSUB", "NUMSUB", meta_key),
        ("PUBLISH", meta_key, ""),
        ("BLMOVE", meta_key, meta_key, "RIGHT", "LEFT", 0.001),  # It is a hash, so this fails at once.
        ("SUBSCRIBE", meta_key),
    ):
        try:
            await ask(connection, *command)
        except ResponseError as error:
            if is_refusal(error):
                refused.append(command[0])
    return refused


def about_refusal(command: str) -> str:
    effect = {
        "WAIT": "Where it has replicas, a start, a decision or an unsafe call takes up to a second longer",
        "PUBSUB": "A killed worker is noticed after 30 s, and not after 2",
    }.get(command, "Workers cannot do without it")
    return f"Redis refuses {command}. {effect}. If the user's ACL is the cause, grant `+{command.lower()}`."


def read_info(text: bytes) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):(.*?)\r$", text.decode(), re.MULTILINE))


def online_replicas(info: dict[str, str]) -> list[tuple[int, int]]:
    """The offset and the lag of each."""
    return [
        (int(found[1]), int(found[2]))
        for name, value in info.items()
        if name.startswith("slave") and (found := re.search(r"state=online.*offset=(\d+).*lag=(\d+)", value))
    ]


def replicas_to_await(info: dict[str, str]) -> int:
    """Every replica that is keeping up, and at least one if any is online."""
    lags = [lag for _, lag in online_replicas(info)]
    return max(sum(lag <= 5 for lag in lags), min(len(lags), 1))
