"""The Celery app that Celeriac makes when it is given none. Its broker is our own Redis."""

import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import kombu
from celery.app.amqp import AMQP, Queues
from celery.utils.text import str_to_list

from celeriac_workers.celery.transport import Connection, options_for
from celeriac_workers.compat.celery_names import CeleryWithOwnBroker
from celeriac_workers.engine.location import KEEPALIVE, Location


class _Queues(Queues):
    """Queues carry the app's name in Redis, while `-Q gpu` and `queue="gpu"` go without it."""

    prefix = ""

    def __missing__(self, name: str) -> Any:
        return super().__missing__(name) if name.startswith(self.prefix) else self[self.prefix + name]

    def select(self, include: Any) -> None:
        super().select([self[name].name for name in str_to_list(include) or ()])

    def deselect(self, exclude: Any) -> None:
        super().deselect([self[name].name for name in exclude or ()])


def direct_queue(name: str) -> Any:
    return kombu.Queue(name, kombu.Exchange(name), routing_key=name)


class DefaultCelery(CeleryWithOwnBroker):
    def __init__(self, name: str, locate: Callable[[], Location]) -> None:
        queues = type("Queues", (_Queues,), {"prefix": f"{name}."})
        amqp = type("AMQP", (AMQP,), {"Connection": Connection, "queues_cls": queues})
        super().__init__(name, amqp=amqp, set_as_current=False)
        self._locate = locate
        self.conf.update(
            task_queues=[direct_queue(f"{name}.{queue}") for queue in ("turns", "tools")],
            task_default_queue=f"{name}.tools",
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            worker_send_task_events=True,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            broker_transport_options={"priority_steps": [0]},
        )

    def broker_settings(self) -> tuple[str, dict[str, Any] | None, dict[str, Any]]:
        # Redis may start after import, and CELERY_BROKER_URL is another app's.
        url, tls, transport = _broker_settings(location := self._locate())
        return url, tls, transport | options_for(location)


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
        urls = (f"sentinel://{login}{host}:{port}/{location.db}" for host, port in location.sentinels)
        return ";".join(urls), None, transport
    tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | {k: v for k, v in options.items() if k.startswith("ssl_")}
    return f"redis://{login}{location}/{location.db}", tls if location.scheme == "rediss" else None, transport
