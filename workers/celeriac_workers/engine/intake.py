"""Taking messages from Redis queues: many at a time, never more than there are free slots, and none lost.

`fetch.lua` does the taking. While a queue is empty, a connection waits for its next message, which
Redis moves to a list of this process's own for the next fetch to find.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from celeriac_workers.engine import keys, ops
from celeriac_workers.engine.claims import Claim, Claimant
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.queues import Prefixes
from celeriac_workers.engine.schema import Due, Kind
from celeriac_workers.engine.wire import OUTAGES, ask
from celeriac_workers.errors import OpFailed
from celeriac_workers.loops import spawn
from celeriac_workers.telemetry import log, log_once

_MOST_AT_ONCE = 256
_BLOCK = 60
_REGISTER_EVERY = 20
_POLL = 0.25
_NEARLY_IDLE, _KEPT_WHEN_IDLE = 4, 32


class Slots:
    """Some queues, by the keys of their lists, with slots of their own. Turns have one, and tools another."""

    def __init__(self, queues: Callable[[], list[str]], size: int) -> None:
        self.queues, self.size, self.busy = queues, size, 0


def _at_once(slots: Slots) -> int:
    """Half of them, so that Redis works on one half while the process runs the other."""
    return min(max(slots.size // 2, _KEPT_WHEN_IDLE), _MOST_AT_ONCE)


class Taken(NamedTuple):
    """A job with its claim, or else a message that Redis keeps until `Intake.release(token)`."""

    slots: Slots
    queue: str
    token: str
    message: bytes | None
    claim: Claim[Any] | None
    due: Due | None
    """For a claimed job that had no message yet."""


class Intake:
    """Lives on the engine loop. The first of `slots` are for tools. `serves` lists the jobs that this
    process has code for."""

    def __init__(
        self,
        client: OpClient,
        claimant: Claimant,
        slots: list[Slots],
        prefixes: Prefixes,
        serves: Callable[[], list[tuple[Kind, str]]],
        take: Callable[[Taken], None],
    ) -> None:
        self._client, self._claimant, self._slots, self._serves, self._take = (
            client,
            claimant,
            slots,
            serves,
            take,
        )
        self._prefixes, self._asked_at = prefixes, 0.0
        self._open, self._asking, self._wanted, self._only_pop = True, False, True, False
        self._registered_at: float | None = None
        self._more: set[str] = set()
        """Queues that may hold messages."""
        self._emptied: dict[str, asyncio.Event] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._supervisor = spawn(self._supervise())
        client.before_batch = self._ride_along
        client.wake()

    def free(self, slots: Slots) -> None:
        slots.busy -= 1
        self.look_again()

    def look_again(self) -> None:
        """After a change in the number of free slots."""
        self._changed.set()
        if self._more and not self._wanted:
            self._want()

    def started(self, token: str) -> None:
        self._client.send(ops.task_started(token=token))

    def release(self, token: str, put_back: bool = False) -> None:
        self._client.send(
            ops.release_message(token=token, put_back=put_back), lambda _: self._claimant.forget(token)
        )

    def register_again(self) -> None:
        """The process has code for more jobs than it has said."""
        self._registered_at = None

    def close(self) -> None:
        self._open = False
        for task in (self._supervisor, *self._watchers.values()):
            task.cancel()

    async def drained(self) -> None:
        """After `close`: wait until nothing that was taken is still running."""
        await asyncio.wait([self._supervisor, *self._watchers.values()])
        self._want()  # With no room, so what has landed meanwhile is put back.
        while self._asking or self._wanted or any(slots.busy for slots in self._slots):
            self._changed.clear()
            await self._changed.wait()

    def _want(self) -> None:
        self._wanted = True
        self._client.wake()

    def _ride_along(self, has_others: bool) -> None:
        # Beside a pool that runs the calls, nearly every batch is that pool's, and makes no turn due.
        is_worth_it = self._slots[0].size or time.monotonic() - self._asked_at > _POLL
        if self._asking or not (self._wanted or (has_others and self._open and is_worth_it)):
            return
        by_queue = {queue: slots for slots in self._slots for queue in slots.queues()}
        asked = [
            ops.FreeSlots(
                random.sample(queues, len(queues)),
                min(max(slots.size - slots.busy, 0), _at_once(slots)) * self._open,
            )
            for slots in self._slots
            if (queues := slots.queues())  # In a random order, so that each gets to be first.
        ]
        serves, now = None, time.monotonic()
        if self._registered_at is None or now - self._registered_at > _REGISTER_EVERY:
            serves, self._registered_at = (
                " ".join(["", *(f"{kind}:{name}" for kind, name in self._serves()), ""]),
                now,
            )
        request = ops.fetch(
            claimant=self._claimant.id,
            worker=self._claimant.worker,
            serial=self._claimant.reserve_tokens(sum(free.room for free in asked)),
            slots=asked,
            # A busy process leaves all but a lone job to the queue, so that work spreads over the fleet.
            keep=_KEPT_WHEN_IDLE if sum(slots.busy for slots in self._slots) <= _NEARLY_IDLE else 1,
            only_pop=self._only_pop,
            turn_prefix=self._prefixes.turn,
            call_prefix=self._prefixes.call,
            serves=serves,
        )
        self._asking, self._wanted, self._asked_at = True, False, now
        self._client.send(request, lambda answer: self._on_answer(by_queue, answer))

    def _on_answer(self, by_queue: dict[str, Slots], answer: ops.Fetched | BaseException) -> None:
        self._asking = False
        self._changed.set()
        # If one job's claim raises, messages are only taken for once, and each is claimed by itself.
        self._only_pop = isinstance(answer, OpFailed) and not self._only_pop
        if isinstance(answer, BaseException):
            self._claimant.release_tokens()
            self._registered_at = None
            if isinstance(answer, OpFailed):
                log_once(str(answer))
                asyncio.get_running_loop().call_later(0 if self._only_pop else _POLL, self._want)
            return
        blobs = iter(answer.blobs)
        taken = []
        for one in answer.taken:
            slots = by_queue.get(one.queue, self._slots[0])
            slots.busy += 1
            message = next(blobs) if one.has_message else None
            taken.append(
                Taken(
                    slots,
                    one.queue,
                    one.token,
                    message,
                    self._claimant.adopt(one.token, one.granted, blobs),
                    one.due,
                )
            )
        self._claimant.release_tokens()
        self._more = set(answer.more)
        for queue, slots in by_queue.items():
            if queue not in self._more and queue in self._emptied:
                self._emptied[queue].set()
            elif queue in self._more and slots.busy < slots.size and self._open:
                self._wanted = True
        if self._wanted:  # The next step goes out first.
            asyncio.get_running_loop().call_soon(self._hand_on, taken)
        else:
            self._hand_on(taken)

    def _hand_on(self, taken: list[Taken]) -> None:
        for item in taken:
            try:
                self._take(item)
            except Exception:
                log.exception("A message could not be handed to a worker's slot")

    async def _supervise(self) -> None:
        """Queues can be added to a running worker, and taken from it."""
        while True:
            queues = {queue for slots in self._slots for queue in slots.queues()}
            for queue in queues - self._watchers.keys():
                self._emptied[queue] = asyncio.Event()
                self._watchers[queue] = spawn(self._watch(queue))
                self._registered_at = None
                self._want()
            for queue in self._watchers.keys() - queues:
                self._watchers.pop(queue).cancel()
            await asyncio.sleep(_POLL)

    async def _watch(self, queue: str) -> None:
        landing, emptied = (
            self._client.prefix + keys.landing(f"{self._claimant.id}:{queue}"),
            self._emptied[queue],
        )
        while True:
            with contextlib.suppress(*OUTAGES):
                async with asyncio.timeout(5):
                    connection = await self._client.location.connect()
                try:
                    while True:
                        await emptied.wait()
                        try:
                            async with asyncio.timeout(_BLOCK + 10):
                                wait = ("BLMOVE", queue, landing, "RIGHT", "LEFT", _BLOCK)
                                if await ask(connection, *wait) is None:
                                    continue
                        except ResponseError as error:
                            if "memory" not in str(error):
                                raise
                            await asyncio.sleep(_POLL)  # A full Redis refuses to wait, but it lets us fetch.
                        emptied.clear()
                        self._want()
                finally:
                    await connection.disconnect(nowait=True)
            self._want()
            await asyncio.sleep(0.1)
