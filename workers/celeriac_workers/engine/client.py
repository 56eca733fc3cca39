"""A connection through which a process changes state.

Ops that gather while a script call is in flight go together in the next, so a busy process pays
for one round trip and one fsync per batch. Every op is safe to repeat, so after a lost
connection the batch is simply sent again.
"""

import asyncio
import contextlib
import hashlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from redis import exceptions as redis_errors
from redis.asyncio.connection import AbstractConnection

from celeriac_workers.engine import keys, ops
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.op import Op, Refused, with_blobs
from celeriac_workers.engine.schema import FORMAT, Due
from celeriac_workers.engine.script import Script
from celeriac_workers.engine.server import Server, refused_commands
from celeriac_workers.engine.wire import OUTAGES, ask, closing
from celeriac_workers.errors import (
    ConfigError,
    OpFailed,
    RedisFull,
    RedisUnavailable,
    ReplicasBehind,
    TooLargeForRedis,
)
from celeriac_workers.loops import spawn
from celeriac_workers.telemetry import log, log_once

T = TypeVar("T")
PATIENCE = 3.0
"""How long a caller's request waits for Redis to come back. Workers wait without end."""
BATCH_OPS, BATCH_BYTES = 500, 1_000_000
_REPLY_TIMEOUT = 5.0
_SLOWEST_LINK = 250_000  # Bytes a second.
_MOST_REFUSALS = 3
_RESTART_MARKER = "return 'celeriac'"


class Unconfirmed(TimeoutError):
    """The batch is sent again, since the master that has it may be about to be replaced."""


class _Answer(msgspec.Struct, array_like=True, gc=False):
    refused: str
    value: msgspec.Raw = msgspec.Raw(b"null")
    blob_names: tuple[str | int, ...] = ()


class _Reply(msgspec.Struct):
    answers: list[_Answer]
    due: list[Due] = []
    chores: list[str] = []


class _Request(NamedTuple):
    op: Op[Any]
    then: Callable[[Any], object]
    """Gets the answer, or an exception."""
    deadline: float | None


_read_reply = msgspec.json.Decoder(_Reply).decode


class OpClient:
    """Made anywhere; its methods run on the engine loop."""

    def __init__(
        self, location: Location, app_name: str, script: Script, publish: Callable[[list[Due]], None]
    ) -> None:
        self.location, self.app_name, self.script = location, app_name, script
        self.prefix = keys.prefix(app_name)
        self.server: Server | None = None
        self.connections_made = 0
        self.before_batch: Callable[[bool], None] | None = None
        """May add an op to the batch that is about to go, and is told whether that has others."""
        self._publish = publish
        self._connection: AbstractConnection | None = None
        self._requests: deque[_Request] = deque()
        self._chores: deque[_Request] = deque()
        self._chore_waiters: list[asyncio.Future[None]] = []
        self._sender: asyncio.Task[None] | None = None
        self._closed = False

    def another(self, kind: "type[OpClient] | None" = None) -> "OpClient":
        """One with a connection of its own."""
        return (kind or OpClient)(self.location, self.app_name, self.script, self._publish)

    def send(
        self, op: Op[T], then: Callable[[T | BaseException], object] | None = None, patient: bool = True
    ) -> None:
        """Queue an op. Ops run in the order of these calls."""
        request = _Request(op, then or _log_failure, None if patient else time.monotonic() + PATIENCE)
        if self._closed:
            request.then(asyncio.CancelledError())
            return
        self._requests.append(request)
        self.wake()

    def call(self, op: Op[T], patient: bool = True) -> asyncio.Future[T]:
        """As `send`, whether or not it is awaited."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.send(op, partial(resolve, answer), patient)
        return answer

    async def inspect(self) -> Server:
        """Raises if Redis is away or unfit."""
        await self.call(ops.ping(), patient=False)
        assert self.server
        return self.server

    async def refused_commands(self) -> list[str]:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                async with (
                    asyncio.timeout(_REPLY_TIMEOUT),
                    closing(await self.location.connect()) as connection,
                ):
                    return await refused_commands(connection, self.prefix + keys.meta())
            except OUTAGES as error:
                if time.monotonic() > deadline:
                    raise self._away(error) from None
            await asyncio.sleep(0.2)

    async def finish_chores(self) -> None:
        """Wait for the work that this client's ops have left to later steps."""
        if self._chores:
            self._chore_waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    async def close(self) -> None:
        self._closed = True
        if self._sender:
            self._sender.cancel()
        while self._requests:
            self._requests.popleft().then(asyncio.CancelledError())
        self._chores.clear()
        self._wake_chore_waiters()
        await self._disconnect()

    def wake(self) -> None:
        if self._sender is None and not self._closed:
            self._sender = spawn(self._send_all())

    def _wake_chore_waiters(self) -> None:
        while self._chore_waiters and not self._chores:
            resolve(self._chore_waiters.pop(), None)

    async def _send_all(self) -> None:
        failures = refusals = timeouts = 0
        queue = self._chores
        while True:
            if self.before_batch and not failures:
                self.before_batch(bool(self._requests))
            if not (self._requests or self._chores):
                break
            if not failures or not queue:  # Chores take turns with requests, so neither starves.
                queue = (
                    self._chores
                    if self._chores and (queue is self._requests or not self._requests)
                    else self._requests
                )
            batch = _next_batch(queue, 1 if refusals else BATCH_OPS)
            size, connected = sum(request.op.size for request in batch), False
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT * 1.5 ** min(timeouts, 8) + size / _SLOWEST_LINK):
                    connection, connected = self._connection or await self._connect(), True
                    outcomes = await self.run(connection, [request.op for request in batch])
                    await self.confirm(connection)
            except redis_errors.OutOfMemoryError:
                full = RedisFull("Redis is full, so nothing was stored. Prune runs or raise its `maxmemory`.")
                outcomes = [full] * len(batch)
            except Exception as error:  # Whatever it is, the requests must not be left without a sender.
                await self._disconnect()
                timeouts += isinstance(error, TimeoutError)
                # Redis took a new connection and then broke off, so it may be this op that it will not have.
                is_the_op = connected and size > BATCH_BYTES / 30 and not isinstance(error, TimeoutError)
                refusals = refusals + 1 if is_the_op else 0
                if refusals <= _MOST_REFUSALS:
                    # One silence proves little: the connection may be stale, or this process was paused.
                    if timeouts != 1 or not isinstance(error, TimeoutError):
                        self._give_up_on_impatient(error, connected)
                    if not failures and any(request.deadline is None for request in self._requests):
                        log.warning(
                            "Redis at %s is not taking writes (%s). Retrying.", self.location, _cause(error)
                        )
                    failures += 1
                    await asyncio.sleep(min(0.02 * failures, 0.2))
                    continue
                outcomes = [_too_large(size, error)]
            failures = refusals = timeouts = 0
            for outcome in outcomes:
                try:
                    queue.popleft().then(outcome)
                except Exception:
                    log.exception("An op's answer could not be handled")
            self._wake_chore_waiters()
        self._sender = None

    async def confirm(self, connection: AbstractConnection) -> None:
        """After each batch, before it is answered."""

    async def run(self, connection: AbstractConnection, batch: Sequence[Op[Any]]) -> list[Any]:
        """One script call. Returns an answer or an exception for the ops that were run: at least the
        first."""
        requests = b"[%b]" % b",".join([op.request for op in batch])
        # While a cluster moves the slot, it turns away a script that names a key which is not there.
        # So no step ever sees half of the app's keys.
        named = (self.prefix + keys.meta(), self.prefix + "absent")
        arguments = (len(named), *named, requests, *(blob for op in batch for blob in op.blobs))
        try:
            reply = await ask(connection, "EVALSHA", self.script.digests[batch[0].new_work], *arguments)
        except redis_errors.NoScriptError:
            reply = await ask(connection, "EVAL", self.script.sources[batch[0].new_work], *arguments)
        blobs = iter(reply)
        head = _read_reply(next(blobs))
        if head.chores:
            deadline = time.monotonic() + PATIENCE  # The rescuer is their backstop.
            self._chores += (_Request(ops.fire(name=name), _log_failure, deadline) for name in head.chores)
            self.wake()
        if head.due:
            self._publish(head.due)
        return [self._outcome(op, answer, blobs) for op, answer in zip(batch, head.answers, strict=False)]

    def _outcome(self, op: Op[Any], answer: _Answer, blobs: Any) -> Any:
        if answer.refused:
            detail = msgspec.json.decode(answer.value) or ""
            if answer.refused == "error":
                return OpFailed(f"The step {op.name} failed in Redis: {self.script.explain(detail)}")
            return Refused(answer.refused, detail)
        try:
            return with_blobs(op.decode, answer.value, answer.blob_names, blobs)
        except msgspec.ValidationError as error:
            return OpFailed(f"The step {op.name} found damaged data in Redis: {error}")

    async def _connect(self) -> AbstractConnection:
        connection = self._connection = await self.location.connect()
        server = await Server.inspect(connection, self.location.said_durable)
        if self.server is None and (refusal := server.refusal()):
            raise ConfigError(refusal)
        run_id = server.info.get("run_id")
        arrival = ops.arrive(
            format=FORMAT,
            durable=server.durable,
            promoted=server.promoted,
            run_id=run_id,
            node=server.node,
            # Without a run id, an empty script cache is the only sign of a restart.
            changed=not run_id and await _marker_is_gone(connection),
        )
        [outcome] = await self.run(connection, [arrival])
        if isinstance(outcome, Refused):
            raise newer_format(outcome.detail)
        if outcome:
            raise outcome
        if not run_id:
            await ask(connection, "SCRIPT", "LOAD", _RESTART_MARKER)
        self.server = server
        self.connections_made += 1
        return connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(*OUTAGES):
                await connection.disconnect(nowait=True)

    def _away(self, error: Exception) -> RedisUnavailable:
        if isinstance(error, Unconfirmed):
            return ReplicasBehind(
                f"The replicas of Redis at {self.location} do not answer, so this may or may not last. "
                "Repeat it, with the same id= if it has one."
            )
        return RedisUnavailable(
            f"Cannot use Redis at {self.location} ({_cause(error)}). "
            "Start it, or correct url= or CELERIAC_URL."
        )

    def _give_up_on_impatient(self, error: Exception, connected: bool) -> None:
        # On a connection that was open, a token may only have expired.
        if not connected and isinstance(
            error, redis_errors.AuthenticationError | redis_errors.NoPermissionError
        ):
            error = ConfigError(f"Redis at {self.location} refused the user or password: {error}")
        now = time.monotonic()
        for queue in (self._requests, self._chores):
            for request in [queue.popleft() for _ in range(len(queue))]:
                if request.deadline and (isinstance(error, ConfigError) or request.deadline < now):
                    request.then(error if isinstance(error, ConfigError) else self._away(error))
                else:
                    queue.append(request)
        self._wake_chore_waiters()


def _next_batch(queue: deque[_Request], most: int) -> list[_Request]:
    batch: list[_Request] = []
    size = 0
    for request in itertools.islice(queue, most):
        size += request.op.size
        if batch and (size > BATCH_BYTES or request.op.new_work != queue[0].op.new_work):
            break
        batch.append(request)
    return batch


def _cause(error: Exception) -> str:
    return str(error) or "no answer"


def _too_large(size: int, error: Exception) -> TooLargeForRedis:
    return TooLargeForRedis(
        f"Redis refuses a write of {size:,} bytes ({error}). Raise its `proto-max-bulk-len` and "
        "`client-query-buffer-limit`, or the service's limit on a request's size"
    )


def newer_format(number: object) -> ConfigError:
    return ConfigError(f"Redis holds runs in format {number}. Upgrade Celeriac.")


async def _marker_is_gone(connection: AbstractConnection) -> bool:
    digest = hashlib.sha1(_RESTART_MARKER.encode()).hexdigest()
    return not (await ask(connection, "SCRIPT", "EXISTS", digest))[0]


def _log_failure(outcome: object) -> None:
    if isinstance(outcome, OpFailed):
        log_once(str(outcome))


def resolve(future: asyncio.Future[T], outcome: T | BaseException) -> None:
    if future.done():
        return
    if isinstance(outcome, asyncio.CancelledError):
        future.cancel()
    elif isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
