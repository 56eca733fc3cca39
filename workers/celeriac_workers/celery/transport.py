"""kombu's Redis transport for the default app. It finds Redis, and logs in, as our own connections do."""

from collections.abc import Callable
from typing import Any

import kombu
from kombu.transport import redis as redis_transport
from redis import exceptions as redis_errors

from celeriac_workers.compat.kombu_names import ChannelChanges
from celeriac_workers.compat.redis_names import BeforeConnect
from celeriac_workers.engine.cluster import is_redirection
from celeriac_workers.engine.location import Location
from celeriac_workers.loops import engine_loop

_locations: dict[int, Location] = {}


class _ToTheOwner(BeforeConnect):
    """On a cluster. To kombu, a slot that moves looks like a lost connection, from which it recovers."""

    location: Location
    disconnect: Callable[[], None]

    def before_connect(self) -> None:
        self.host, self.port = engine_loop.wait(self.location.find())

    def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().read_response(*args, **kwargs)  # type: ignore[misc]
        except redis_errors.ResponseError as error:
            if not is_redirection(error):
                raise
            self.disconnect()
            raise redis_errors.ConnectionError(f"The app's slot is moving ({error}).") from None


class _Channel(ChannelChanges):
    def __init__(self, transport: Any, **kwargs: Any) -> None:
        self.location = _locations[transport.client.transport_options["location"]]
        if not self.location.is_known:
            engine_loop.wait(self.location.find())
        self.global_keyprefix = self.location.queue_prefix
        self.sentinel_kwargs = self.location.sentinel_settings(timeout=1)
        super().__init__(transport, **kwargs)  # type: ignore[call-arg]

    def adapt(self, params: dict[str, Any]) -> dict[str, Any]:
        if self.location.credential_provider:
            params |= {"username": None, "password": None}
            params["credential_provider"] = self.location.credential_provider
        if self.location.cluster:
            bases = (_ToTheOwner, params["connection_class"])
            params["connection_class"] = type("Connection", bases, {"location": self.location})
        return params


class Transport(redis_transport.Transport):
    Channel = type("Channel", (_Channel, redis_transport.Channel), {})


class SentinelTransport(redis_transport.SentinelTransport):
    Channel = type("Channel", (_Channel, redis_transport.SentinelChannel), {})


class Connection(kombu.Connection):
    """Names its transport by a path, since kombu's pools copy its settings and not its class."""

    transport_cls: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._use_ours()

    def switch(self, url: str) -> None:
        super().switch(url)
        self._use_ours()

    def _use_ours(self) -> None:
        kind = "SentinelTransport" if "sentinel" in self.transport_cls.lower() else "Transport"
        self.transport_cls = f"{__name__}:{kind}"


def options_for(location: Location) -> dict[str, Any]:
    """Transport options end up in JSON, so they only point to it."""
    _locations[id(location)] = location
    return {"location": id(location)}
