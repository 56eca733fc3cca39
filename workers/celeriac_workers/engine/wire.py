"""Speaking to Redis over one bare connection."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

OUTAGES = (RedisError, OSError)


async def ask(connection: AbstractConnection, *command: Any) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


@contextlib.asynccontextmanager
async def closing(connection: AbstractConnection) -> AsyncIterator[AbstractConnection]:
    try:
        yield connection
    finally:
        await connection.disconnect(nowait=True)
