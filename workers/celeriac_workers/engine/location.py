"""Where Redis is: one URL, read once, for our own connections and for the broker's."""

import asyncio
import os
import socket
import weakref
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.asyncio.connection import AbstractConnection, Connection, parse_url
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.credentials import CredentialProvider, UsernamePasswordCredentialProvider
from redis.exceptions import ConnectionError as RedisConnectionError

from celeriac_workers.compat.redis_names import socket_of
from celeriac_workers.engine.cluster import Address, Cluster, keeps_slots_apart
from celeriac_workers.engine.wire import OUTAGES, closing
from celeriac_workers.errors import ConfigError

CONNECT_TIMEOUT = 2.0
_FORMS = (
    "redis://[user:password@]host:port/db, rediss://..., unix:///path or "
    "sentinel://host:port/db?master_name=NAME;sentinel://host:port"
)
# A peer that vanishes without a word is noticed in about 20 s.
KEEPALIVE = {
    getattr(socket, name): value
    for name, value in {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}.items()
    if hasattr(socket, name)
}


_connections: "weakref.WeakSet[AbstractConnection]" = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A child that kept a worker's connections open would hide that worker's death."""
    with open(os.devnull) as nothing:
        for connection in list(_connections):
            opened = socket_of(connection)
            if opened and opened.fileno() >= 0:
                os.dup2(nothing.fileno(), opened.fileno(), inheritable=False)
    _connections.clear()


os.register_at_fork(after_in_child=_let_go_in_child)


class Location:
    def __init__(
        self, url: str, app_name: str, credential_provider: CredentialProvider | None = None
    ) -> None:
        self.url, self._app_name, self.credential_provider = url.strip(), app_name, credential_provider
        self.is_known = False
        """Whether it is a cluster is learnt on the first connection."""
        self.cluster: Cluster | None = None
        try:
            parts = [urlsplit(part.strip()) for part in self.url.split(";")]
            self.scheme = parts[0].scheme
            self.sentinels = [(p.hostname, p.port or 26379) for p in parts if p.scheme == "sentinel"]
            self._nodes = [(p.hostname or "localhost", p.port or 6379) for p in parts]
            query = {name: value for part in parts for name, value in parse_qsl(part.query)}
            self.master_name = query.pop("master_name", None)
            self._sentinel_password = query.pop("sentinel_password", None)
            self.said_durable = query.pop("durable", "").lower() in ("true", "yes", "1")
            scheme = "redis" if self.sentinels else self.scheme
            if "ssl_cert_reqs" in query:  # Celery's docs spell it CERT_REQUIRED.
                query["ssl_cert_reqs"] = query["ssl_cert_reqs"].lower().removeprefix("cert_")
            address = parts[0].netloc + parts[0].path
            self.options: dict[str, Any] = dict(parse_url(f"{scheme}://{address}?{urlencode(query)}"))
        except ValueError:
            # The parser's own message can quote a piece of the password.
            raise ConfigError(
                f"The Redis URL cannot be read. Use {_FORMS}, and percent-encode the password."
            ) from None
        if self.sentinels and not self.master_name:
            raise ConfigError("A Sentinel URL must name its master: add ?master_name=NAME.")
        self.db = int(self.options.get("db", 0))

    @property
    def queue_prefix(self) -> str:
        """On a cluster, the broker's keys must be in the app's slot too."""
        return f"{{{self._app_name}}}" if self.cluster else ""

    def __str__(self) -> str:
        """The address without credentials, for messages."""
        options = self.options
        return str(options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}")

    def sentinel_settings(self, timeout: float) -> dict[str, Any]:
        # Not as `password`, which some versions of redis-py print in their errors.
        login = self._sentinel_password and UsernamePasswordCredentialProvider(
            password=self._sentinel_password
        )
        return {
            "credential_provider": login or None,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
        }

    async def connect(self) -> AbstractConnection:
        """A connection to the present master. Reads have no timeout: callers set their own."""
        try:
            return await self._connect(await self.find())
        except (*OUTAGES, asyncio.CancelledError):
            if self.cluster:
                self.cluster.doubt()
            raise

    async def find(self) -> Address:
        """The present master."""
        if self.master_name:
            self.is_known = True
            return await self._find_master(self.master_name)
        if not self.is_known and "path" not in self.options:
            self._nodes.append(first := self._nodes.pop(0))
            async with asyncio.timeout(5), closing(await self._connect(first)) as connection:
                if await keeps_slots_apart(connection):
                    self.cluster = self.cluster or Cluster(self._app_name, [first, *self._nodes])
                elif len(self._nodes) > 1:
                    raise ConfigError("The Redis URL names several servers that are no cluster. Name one.")
        self.is_known = True
        return await self.cluster.owner(self._connect) if self.cluster else self._nodes[0]

    async def _connect(self, address: Address) -> AbstractConnection:
        options = {"socket_connect_timeout": CONNECT_TIMEOUT, **self.options}
        options |= {"socket_timeout": None, "protocol": 2}
        if "path" not in options:
            options["host"], options["port"] = address
            options |= {"socket_keepalive": True, "socket_keepalive_options": KEEPALIVE}
        if self.credential_provider:
            try:  # On a thread, since it may ask a token service.
                *user, options["password"] = await asyncio.to_thread(self.credential_provider.get_credentials)
            except Exception as error:
                raise RedisConnectionError(f"credential_provider raised {type(error).__name__}") from error
            options["username"] = user[0] if user else None
        connection: AbstractConnection = options.pop("connection_class", Connection)(**options)
        await connection.connect()
        _connections.add(connection)
        return connection

    async def _find_master(self, name: str) -> Address:
        settings = self.sentinel_settings(timeout=0.5)
        sentinel = Sentinel([(host or "", port) for host, port in self.sentinels], sentinel_kwargs=settings)
        try:
            master: Address = await sentinel.discover_master(name)
            return master
        except MasterNotFoundError:
            raise RedisConnectionError(f"no Sentinel answers with a master named '{name}'") from None
        finally:
            for client in sentinel.sentinels:
                await client.aclose()
