"""The one connection through which a process changes state.

Ops that gather while a script call is in flight go together in the next, so a busy process pays
for one round trip and one fsync per batch. Every op is safe to repeat, so after a lost
connection the batch is simply sent again.
"""

import asyncio
import contextlib
import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from redis import exceptions as redis_errors
from redis.asyncio.connection import AbstractConnection

from celeriac_workers.engine.jobs import Due
from celeriac_workers.engine.location import Location, ask
from celeriac_workers.engine.script import Answer, Script, pack, unpack
from celeriac_workers.engine.server import Server
from celeriac_workers.errors import CeleriacError, ConfigError, RedisFull, RedisUnavailable
from celeriac_workers.loops import spawn
from celeriac_workers.telemetry import log

PATIENCE = 3.0
"""How long a caller's request waits for Redis to come back. Workers wait without end."""
OUTAGES = (redis_errors.RedisError, OSError)
_REPLY_TIMEOUT = 5.0
_SMALL_BATCH, _BATCH = 32, 500
_RESTART_MARKER = "return 'celeriac'"
_read_nudges = msgspec.json.Decoder(list[Due]).decode


@dataclass(slots=True)
class _Request:
    packed: list[Any]
    answer: asyncio.Future[Answer]
    deadline: float | None
    new_work: bool


class OpClient:
    def __init__(
        self, location: Location, prefix: str, script: Script, publish: Callable[[list[Due]], None]
    ) -> None:
        self.location, self.prefix, self.script = location, prefix, script
        self.server: Server | None = None
        self.connections_made = 0
        self._publish = publish
        self._connection: AbstractConnection | None = None
        self._requests: deque[_Request] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._closed = False

    def call(
        self, op: str, args: Any, *blobs: bytes, patient: bool = False, new_work: bool = False
    ) -> asyncio.Future[Answer]:
        """Queue an op. Ops run in the order of these calls, whether or not they are awaited."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        if self._closed:
            answer.cancel()
            return answer
        deadline = None if patient else time.monotonic() + PATIENCE
        self._requests.append(_Request(pack(op, args, blobs), answer, deadline, new_work))
        if self._sender is None:
            self._sender = spawn(self._send_all())
        return answer

    async def close(self) -> None:
        self._closed = True
        if self._sender:
            self._sender.cancel()
        for request in self._requests:
            request.answer.cancel()
        await self._disconnect()

    async def _send_all(self) -> None:
        failures, timeout = 0, _REPLY_TIMEOUT
        while self._requests:
            try:
                async with asyncio.timeout(timeout):
                    await self._send_batch()
            except Exception as error:  # Whatever it is, the requests must not be left without a sender.
                await self._disconnect()
                if self._give_up_on_impatient(error) and not failures:
                    cause = str(error) or type(error).__name__
                    log.warning("Redis at %s is not taking writes (%s). Retrying.", self.location, cause)
                failures += 1
                if isinstance(error, TimeoutError):  # The batch may simply be that large.
                    timeout = min(timeout * 1.5, 120)
                await asyncio.sleep(min(0.02 * failures, 0.2))
            else:
                failures, timeout = 0, _REPLY_TIMEOUT
        self._sender = None

    async def _send_batch(self) -> None:
        connection = self._connection or await self._connect()
        new_work = self._requests[0].new_work
        batch: list[_Request] = []
        # Half of a long line, so that Redis works on the second half while we work on the first.
        size = min(max(len(self._requests) // 2, _SMALL_BATCH), _BATCH)
        for request in self._requests:
            if request.new_work != new_work or len(batch) == size:
                break
            batch.append(request)
        try:
            answers = await self.run(connection, [part for r in batch for part in r.packed], new_work)
        except redis_errors.OutOfMemoryError:
            full = RedisFull("Redis is full, so nothing was stored. Prune runs or raise its `maxmemory`.")
            for _ in batch:
                _resolve(self._requests.popleft(), full)
            return
        for answer in answers:
            failed = answer.refused == "error"
            problem = CeleriacError(f"Redis refused {answer.value['detail']}") if failed else None
            _resolve(self._requests.popleft(), problem or answer)

    async def run(
        self, connection: AbstractConnection, ops: list[Any], new_work: bool = False
    ) -> list[Answer]:
        try:
            reply = await ask(connection, "EVALSHA", self.script.digests[new_work], 0, self.prefix, *ops)
        except redis_errors.NoScriptError:
            reply = await ask(connection, "EVAL", self.script.sources[new_work], 0, self.prefix, *ops)
        if reply[0]:
            self._publish(_read_nudges(reply[0]))
        return [unpack(answer) for answer in reply[1:]]

    async def _connect(self) -> AbstractConnection:
        connection = self._connection = await self.location.connect()
        server = await Server.inspect(connection)
        if self.server is None and (refusal := server.refusal()):
            raise ConfigError(refusal)
        facts: dict[str, Any] = {"durable": server.durable, "promoted": server.promoted}
        if server.info:
            facts["id"] = server.info["run_id"]
        else:  # Without INFO, an empty script cache is the only sign of a restart.
            facts["changed"] = await _marker_is_gone(connection)
        [answer] = await self.run(connection, pack("arrive", facts))
        await ask(connection, "SCRIPT", "LOAD", _RESTART_MARKER)
        if answer.refused == "format":
            raise ConfigError(f"Redis holds runs in format {answer.value['detail']}. Upgrade Celeriac.")
        self.server = server
        self.connections_made += 1
        return connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(*OUTAGES):
                await connection.disconnect(nowait=True)

    def _give_up_on_impatient(self, error: Exception) -> bool:
        """Returns whether anything waits on without end."""
        refusals = (redis_errors.AuthenticationError, redis_errors.NoPermissionError)
        if isinstance(error, refusals):
            error = ConfigError(f"Redis at {self.location} refused the user or password in the URL: {error}")
        now = time.monotonic()
        for request in list(self._requests):
            if request.deadline and isinstance(error, ConfigError):
                _resolve(request, error)
            elif request.deadline and request.deadline < now:
                cause = str(error) or "no answer"
                remedy = "Start it, or correct url= or CELERIAC_URL."
                _resolve(
                    request, RedisUnavailable(f"Cannot use Redis at {self.location} ({cause}). {remedy}")
                )
        self._requests = deque(request for request in self._requests if not request.answer.done())
        return any(request.deadline is None for request in self._requests)


async def _marker_is_gone(connection: AbstractConnection) -> bool:
    digest = hashlib.sha1(_RESTART_MARKER.encode()).hexdigest()
    return not (await ask(connection, "SCRIPT", "EXISTS", digest))[0]


def _resolve(request: _Request, outcome: Answer | Exception) -> None:
    if request.answer.done():
        return
    if isinstance(outcome, Exception):
        request.answer.set_exception(outcome)
    else:
        request.answer.set_result(outcome)
