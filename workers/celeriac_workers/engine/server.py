"""What kind of Redis this is, and whether runs are safe on it."""

import contextlib
import re
from dataclasses import dataclass

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import BusyLoadingError, ResponseError

from celeriac_workers.engine.location import ask


@dataclass(frozen=True)
class Server:
    info: dict[str, str]
    """Empty if the ACL user may not run INFO."""
    appendfsync: str | None

    @classmethod
    async def inspect(cls, connection: AbstractConnection) -> "Server":
        info, appendfsync = await read_info(connection), None
        if info.get("loading") == "1":  # Until it has loaded, it reports its append-only file as off.
            raise BusyLoadingError("Redis is loading its data")
        with contextlib.suppress(ResponseError, IndexError):  # Managed servers often hide CONFIG.
            appendfsync = (await ask(connection, "CONFIG", "GET", "appendfsync"))[1].decode()
        return cls(info, appendfsync)

    @property
    def durable(self) -> bool:
        return self.info.get("aof_enabled") == "1" and self.appendfsync == "always"

    @property
    def promoted(self) -> bool:
        """It has been a replica since it started, so its data came from a master and not from disk."""
        return int(self.info.get("total_net_repl_input_bytes", 0)) > 0

    def refusal(self) -> str | None:
        version = self.info.get("redis_version", "7")
        if int(version.split(".")[0]) < 7:
            return f"Redis {version} is too old. Use Redis 7 or later, or Valkey."
        if self.info.get("cluster_enabled") == "1":
            return "Redis Cluster is not supported. Use one Redis, with Sentinel if it must fail over."
        policy = self.info.get("maxmemory_policy", "")
        if policy.startswith("allkeys"):
            return (
                f"Redis has the eviction policy {policy}, which could delete runs. "
                "Set `maxmemory-policy noeviction`, or use another Redis."
            )
        return None

    def warning(self) -> str | None:
        if self.durable:
            return None
        if not self.info:
            return (
                "This Redis user may not run INFO, so persistence, eviction and replicas cannot be "
                "checked. Grant it `+info +config|get`."
            )
        keeps = "keeps only snapshots"
        if self.info.get("aof_enabled") == "1":
            keeps = f"has appendfsync {self.appendfsync or 'hidden'}"
        return (
            f"Redis {keeps}, so a restart can lose its last writes; runs that could then repeat a side "
            "effect will be paused. Set `appendonly yes` and `appendfsync always`."
        )


async def read_info(connection: AbstractConnection, *sections: str) -> dict[str, str]:
    try:
        text = (await ask(connection, "INFO", *sections)).decode()
    except ResponseError:
        return {}
    return dict(re.findall(r"^(\w+):(.*?)\r$", text, re.MULTILINE))


def replicas_to_await(info: dict[str, str]) -> int:
    """Every replica that is keeping up, and at least one if any is online."""
    lags = [
        int(found[1])
        for name, value in info.items()
        if name.startswith("slave") and (found := re.search(r"state=online.*lag=(\d+)", value))
    ]
    return max(sum(lag <= 5 for lag in lags), min(len(lags), 1))
