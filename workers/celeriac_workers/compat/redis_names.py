"""Of redis-py."""

from typing import Any

from redis.asyncio.connection import AbstractConnection


def socket_of(connection: AbstractConnection) -> Any:
    return connection._writer and connection._writer.get_extra_info("socket")


class BeforeConnect:
    """Mixed into a blocking connection, to be called each time that it opens a socket."""

    def before_connect(self) -> None:
        raise NotImplementedError

    def _connect(self) -> Any:
        self.before_connect()
        return super()._connect()  # type: ignore[misc]
