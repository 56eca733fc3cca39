"""Where Redis is: one URL, read once, for our own connections and for the broker's."""

import os
import socket
import weakref
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.asyncio.connection import AbstractConnection, Connection, parse_url
from redis.asyncio.sentinel import Sentinel
from redis.exceptions import RedisError

from celeriac_workers.errors import ConfigError

CONNECT_TIMEOUT = 2.0
OUTAGES = (RedisError, OSError)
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
            opened = connection._writer and connection._writer.get_extra_info("socket")
            if opened and opened.fileno() >= 0:
                os.dup2(nothing.fileno(), opened.fileno(), inheritable=False)
    _connections.clear()


os.register_at_fork(after_in_child=_let_go_in_child)


class Location:
    def __init__(self, url: str) -> None:
        self.url = url.strip()
        try:
            parts = [urlsplit(part.strip()) for part in self.url.split(";")]
            self.scheme = parts[0].scheme
            self.sentinels = [(p.hostname, p.port or 26379) for p in parts if p.scheme == "sentinel"]
            query = {name: value for part in parts for name, value in parse_qsl(part.query)}
            self.master_name = query.pop("master_name", None)
            self.sentinel_password = query.pop("sentinel_password", None)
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

    def __str__(self) -> str:
        """The address without credentials, for messages."""
        options = self.options
        return str(options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}")

    async def connect(self) -> AbstractConnection:
        """A connection to the present master. Reads have no timeout: callers set their own."""
        options = {"socket_connect_timeout": CONNECT_TIMEOUT, **self.options}
        options |= {"socket_timeout": None, "protocol": 2}
        if "path" not in options:
            options |= {"socket_keepalive": True, "socket_keepalive_options": KEEPALIVE}
        if self.master_name:
            options["host"], options["port"] = await self._find_master(self.master_name)
        connection: AbstractConnection = options.pop("connection_class", Connection)(**options)
        await connection.connect()
        _connections.add(connection)
        return connection

    async def _find_master(self, name: str) -> Any:
        settings = {"password": self.sentinel_password, "socket_timeout": 0.5, "socket_connect_timeout": 0.5}
        sentinel = Sentinel([(host or "", port) for host, port in self.sentinels], sentinel_kwargs=settings)
        try:
            return await sentinel.discover_master(name)
        finally:
            for client in sentinel.sentinels:
                await client.aclose()


async def ask(connection: AbstractConnection, *command: Any) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()
