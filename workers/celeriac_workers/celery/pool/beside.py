"""On an attached app, our pool runs beside the user's own, in the worker's main process.

Their other tasks keep their pool, their transport and their slots. Any worker takes turns this way, so
that none holds a slot while Claude writes, and `celeriac worker` takes calls too.
"""

import asyncio
from typing import Any

from celery import signals

from celeriac_workers.celery import lifecycle
from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.pool.dispatcher import DEFAULT_SLOTS, Dispatcher
from celeriac_workers.celery.pool.other_tasks import OtherTask
from celeriac_workers.engine.queues import shortcut
from celeriac_workers.engine.schema import Kind
from celeriac_workers.loops import engine_loop, spawn

_FOLLOW_QUEUES_EVERY = 0.25
_pools: list["_Beside"] = []
_tool_slots = 0


def watch() -> None:
    """Start it if this process turns out to be a worker."""
    signals.worker_ready.connect(_begin)
    signals.worker_shutting_down.connect(_stop_fetching)


def take_calls(slots: int | None) -> None:
    global _tool_slots
    _tool_slots = slots or DEFAULT_SLOTS


class _Beside:
    """Lives on the engine loop."""

    def __init__(self, binding: Binding, consumer: Any) -> None:
        self._binding, self._consumer = binding, consumer
        self._dispatcher = Dispatcher(binding, self._queues, _tool_slots, _drop)
        self._dispatcher.events.are_wanted = self._sends_task_events
        self._following = spawn(self._follow_queues())

    def _queues(self) -> list[str]:
        return list(self._binding.celery.amqp.queues.consume_from)

    def _sends_task_events(self) -> bool:
        """Flower turns them on in a running worker."""
        sender = self._consumer.event_dispatcher
        return bool(sender and sender.enabled and (not sender.groups or "task" in sender.groups))

    async def _follow_queues(self) -> None:
        claimant = await asyncio.shield(self._binding.connections.join())
        try:
            while True:
                served = {shortcut(Kind.CALL, queue): bool(_tool_slots) for queue in self._queues()}
                for queue in self._binding.turn_queues.intersection(self._queues()):
                    served[shortcut(Kind.TURN, queue)] = True
                claimant.announce(served)
                await asyncio.sleep(_FOLLOW_QUEUES_EVERY)
        finally:
            claimant.announce({})

    def close(self) -> None:
        self._following.cancel()
        self._dispatcher.close()

    async def drain(self) -> None:
        self.close()
        await self._dispatcher.drain()


def _drop(task: OtherTask) -> None:
    task.release()
    task.free_slot()


def _begin(sender: Any, **_: Any) -> None:
    async def begin(binding: Binding) -> None:
        _pools.append(_Beside(binding, sender))

    # Greenlets are cheap to hold, and their locks do not work between threads.
    for binding in lifecycle.serving() if not sender.pool.is_green else ():
        if binding.attached:
            engine_loop.wait(begin(binding))
            lifecycle.before_leaving.append(_drain)


def _stop_fetching(**_: Any) -> None:
    for pool in _pools:
        engine_loop.soon(pool.close)


def _drain() -> None:
    if not lifecycle.is_cold_shutdown():
        engine_loop.wait(_pools.pop().drain())
