"""Of kombu: what the default app changes in its Redis transport."""

import contextlib
from typing import Any

from kombu.transport import redis as redis_transport
from kombu.transport import virtual
from redis.exceptions import OutOfMemoryError


def _is_job(message: Any) -> bool:
    task = message.headers.get("task", "") if message else ""
    return task.startswith("celeriac.") and task.endswith((".turn", ".call"))


class _QoS(redis_transport.QoS):
    """kombu copies each unacknowledged message to Redis. Jobs need no copy: the rescuer sends them again.

    Other tasks go without one when Redis is too full for it, so that the worker keeps going.
    """

    def append(self, message: Any, delivery_tag: str) -> None:
        if not _is_job(message):
            with contextlib.suppress(OutOfMemoryError):
                return super().append(message, delivery_tag)  # type: ignore[no-any-return]
        virtual.QoS.append(self, message, delivery_tag)

    def ack(self, delivery_tag: str) -> None:
        keeper = virtual.QoS if _is_job(self._delivered.get(delivery_tag)) else redis_transport.QoS
        keeper.ack(self, delivery_tag)

    def restore_visible(self, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(OutOfMemoryError):
            super().restore_visible(*args, **kwargs)


class ChannelChanges:
    """Mixed into kombu's Redis channels."""

    QoS = _QoS
    connection: Any
    _remembered: dict[str, Any] | None = None

    def adapt(self, params: dict[str, Any]) -> dict[str, Any]:
        """The arguments of its connections, from those that kombu would use."""
        raise NotImplementedError

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        # After a Redis restart kombu restores messages through the closed connection, whose
        # settings are gone by then, and the worker exits. So remember them.
        if asynchronous or self._remembered is None:
            params = self.adapt(super()._connparams(asynchronous))  # type: ignore[misc]
            if asynchronous:
                return params
            self._remembered = params
        return dict(self._remembered)

    def _queue_bind(self, *binding: Any) -> None:
        # A worker must start on a full Redis too. Our messages name their queue and need no binding.
        with contextlib.suppress(OutOfMemoryError):
            super()._queue_bind(*binding)  # type: ignore[misc]

    def _brpop_start(self, *args: Any, **kwargs: Any) -> None:
        # Our pool fetches for itself, in batches; kombu then keeps only remote control.
        if not self.connection.client.transport_options.get("fetched_by_pool"):
            super()._brpop_start(*args, **kwargs)  # type: ignore[misc]
