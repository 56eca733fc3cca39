"""The Celery app that Celeriac makes when it is given none. Its broker is our own Redis."""

import contextlib
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import kombu
from celery import Celery
from celery.app.amqp import AMQP, Queues
from kombu.transport import redis as redis_transport
from kombu.transport import virtual
from redis.exceptions import OutOfMemoryError

from celeriac_workers.engine.location import KEEPALIVE, Location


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


class _Channel:
    """Mixed into kombu's Redis channels."""

    QoS = _QoS
    connection: Any
    _remembered: dict[str, Any] | None = None

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        # After a Redis restart kombu restores messages through the closed connection, whose
        # settings are gone by then, and the worker exits. So remember them.
        if asynchronous or self._remembered is None:
            params: dict[str, Any] = super()._connparams(asynchronous)  # type: ignore[misc]
            if asynchronous:
                return params
            self._remembered = params
        return dict(self._remembered)

    def _queue_bind(self, *binding: Any) -> None:
        # A worker must start on a full Redis too. Our messages name their queue and need no binding.
        with contextlib.suppress(OutOfMemoryError):
            super()._queue_bind(*binding)  # type: ignore[misc]

    def _brpop_start(self, timeout: float | None = None) -> None:
        # Our pool fetches for itself, in batches; kombu then keeps only remote control.
        if not self.connection.client.transport_options.get("fetched_by_pool"):
            super()._brpop_start(timeout)  # type: ignore[misc]


class Transport(redis_transport.Transport):
    Channel = type("Channel", (_Channel, redis_transport.Channel), {})


class SentinelTransport(redis_transport.SentinelTransport):
    Channel = type("Channel", (_Channel, redis_transport.SentinelChannel), {})


class _Connection(kombu.Connection):
    def get_transport_cls(self) -> type:
        return SentinelTransport if self.transport_cls == "sentinel" else Transport


class _Queues(Queues):
    """Queues carry the app's name in Redis, while `-Q gpu` and `queue="gpu"` go without it."""

    prefix = ""

    def __missing__(self, name: str) -> Any:
        return super().__missing__(name) if name.startswith(self.prefix) else self[self.prefix + name]

    def deselect(self, exclude: Any) -> None:
        super().deselect([self[name].name for name in exclude or ()])


def direct_queue(name: str) -> Any:
    return kombu.Queue(name, kombu.Exchange(name), routing_key=name)


class DefaultCelery(Celery):
    def __init__(self, name: str, locate: Callable[[], Location]) -> None:
        queues = type("Queues", (_Queues,), {"prefix": f"{name}."})
        amqp = type("AMQP", (AMQP,), {"Connection": _Connection, "queues_cls": queues})
        super().__init__(name, amqp=amqp, set_as_current=False)
        self._locate = locate
        self.conf.update(
            task_queues=[direct_queue(f"{name}.{queue}") for queue in ("turns", "tools")],
            task_default_queue=f"{name}.tools",
            task_ignore_result=True,
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            worker_send_task_events=True,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            broker_transport_options={"priority_steps": [0]},
        )

    def _connection(self, url: str, *args: Any, **options: Any) -> Any:
        # Not from the settings: Redis may start after import, and CELERY_BROKER_URL is another app's.
        url, tls, transport = _broker_settings(self._locate())
        options["transport_options"] = transport | (options.get("transport_options") or {})
        return super()._connection(url, *args, **(options | {"ssl": tls}))


def _broker_settings(location: Location) -> tuple[str, dict[str, Any] | None, dict[str, Any]]:
    options = location.options
    user, password = (quote(options.get(part) or "", safe="") for part in ("username", "password"))
    login = f"{user}:{password}@" if password else ""
    if "path" in options:
        return f"redis+socket://{login}{options['path']}?virtual_host={location.db}", None, {}
    transport: dict[str, Any] = {"socket_connect_timeout": 2, "socket_timeout": 30}
    transport |= {"socket_keepalive": True, "socket_keepalive_options": KEEPALIVE}
    if location.sentinels:
        transport["master_name"] = location.master_name
        transport["sentinel_kwargs"] = {"password": location.sentinel_password, "socket_timeout": 1}
        urls = (f"sentinel://{login}{host}:{port}/{location.db}" for host, port in location.sentinels)
        return ";".join(urls), None, transport
    tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | {k: v for k, v in options.items() if k.startswith("ssl_")}
    return f"redis://{login}{location}/{location.db}", tls if location.scheme == "rediss" else None, transport
