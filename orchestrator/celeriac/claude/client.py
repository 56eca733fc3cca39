"""Streaming one request through the SDK, with whichever client the app was given."""

import asyncio
import contextlib
import inspect
import os
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from celeriac.claude.facts import UNKNOWN, Facts, Feature, from_models_api
from celeriac.claude.request import Request
from celeriac_workers.loops import spawn
from celeriac_workers.text import digest

ClientFactory = Callable[[], Any] | Callable[[Any], Any]
OnEvent = Callable[[dict[str, Any]], None]
OnHeaders = Callable[[Mapping[str, str]], None]
_CREDENTIALS = ("api_key", "auth_token", "aws_access_key", "aws_profile", "project_id", "workspace_id")
_REGIONAL_MODEL = re.compile(r"(^|/)(?!global\.)[a-z-]+\.anthropic\.")
_MODELS_TIMEOUT = 3
_TENANTS_CLIENT_LASTS, _MOST_CLIENTS = 300, 1000


class NoClient(Exception):
    """The client factory raised. Its message is left out, since it may quote a key."""


def default_client() -> Any:
    import anthropic

    return anthropic.AsyncAnthropic()


def takes_tenant(factory: ClientFactory) -> bool:
    """A client's class is a factory too, and all its parameters have defaults."""
    taken = inspect.signature(factory).parameters.values()
    return any(
        p.name == "tenant"
        or (p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        for p in taken
    )


def has_credentials(factory: ClientFactory) -> bool:
    """A guess, for `celeriac doctor`. A client that the user makes brings its own."""
    variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_PROFILE")
    return factory is not default_client or any(map(os.environ.get, variables))


class Endpoint:
    """One SDK client. Lives on the engine loop."""

    def __init__(self, client: Any) -> None:
        import anthropic

        self.client, self.is_async = client, inspect.iscoroutinefunction(client.post)
        self._is_plain = type(client) in (anthropic.Anthropic, anthropic.AsyncAnthropic)
        self.made_at = time.monotonic()
        self.address = digest(client.base_url)[:12]
        self._credential = [self.address, *(getattr(client, name, None) for name in _CREDENTIALS)]
        given = (value for name, value in client.default_headers.items() if name.lower() == "anthropic-beta")
        self._betas = [beta.strip() for value in given if isinstance(value, str) for beta in value.split(",")]

    def account(self, model: str) -> str:
        """What the API counts its rate limits by."""
        return digest([*self._credential, model])[:16]

    def is_regional(self, model: str) -> bool:
        if "anthropic." in model:  # Bedrock says it in the model's id.
            return bool(_REGIONAL_MODEL.search(model))
        return getattr(self.client, "region", None) not in (None, "global")

    async def describe(self, model: str) -> Facts:
        known = UNKNOWN if self._is_plain else Facts((Feature.AUTOMATIC_CACHE,))
        if getattr(self.client, "models", None):
            with contextlib.suppress(Exception):  # Refusals will teach the same.
                path, options = f"/v1/models/{quote(model, safe='')}?beta=true", {"timeout": _MODELS_TIMEOUT}
                return known | from_models_api(
                    await self.call(self.client.get, path, cast_to=object, options=options)
                )
        return known

    async def call(self, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
        return await (method(*args, **named) if self.is_async else asyncio.to_thread(method, *args, **named))

    def options(self, betas: list[str]) -> dict[str, Any]:
        return {"headers": {"anthropic-beta": ",".join(dict.fromkeys(self._betas + betas))}} if betas else {}

    def body(self, encoded: bytes) -> dict[str, Any]:
        """The clients of partner clouds rewrite the body, so they need it as plain data."""
        return {"content": encoded} if self._is_plain else {"body": msgspec.json.decode(encoded)}

    async def stream(self, request: Request, on_event: OnEvent, on_headers: OnHeaders) -> None:
        import anthropic

        # Events stay plain dicts: the SDK's models cost more than the rest of a turn, and its
        # accumulator is quadratic in a long tool call.
        arguments = {"cast_to": object, "stream": True, "options": self.options(request.betas)}
        arguments["stream_cls"] = (anthropic.AsyncStream if self.is_async else anthropic.Stream)[object]
        arguments |= self.body(msgspec.json.encode(request.body))
        try:
            events = await self.call(self.client.post, "/v1/messages", **arguments)
        except anthropic.APIStatusError as error:
            on_headers(error.response.headers)
            raise
        on_headers(events.response.headers)
        if not self.is_async:
            return await _stream_in_thread(events, on_event)
        async with events:
            async for event in events:
                on_event(event)


class Claude:
    """A process's client, and what it has been told of models. The SDK is imported only if it takes turns."""

    def __init__(self, factory: ClientFactory) -> None:
        self._factory: Callable[..., Any] = factory
        self.by_tenant = takes_tenant(factory)
        self._endpoints: dict[str | None, asyncio.Future[Endpoint]] = {}
        self._described: dict[tuple[str, str], asyncio.Future[Facts]] = {}

    def forget_client(self, tenant: str | None) -> None:
        """So that the next request reads its credentials afresh. The SDK closes a client that is dropped."""
        self._endpoints.pop(tenant if self.by_tenant else None, None)

    async def close(self) -> None:
        made, self._endpoints = self._endpoints.values(), {}
        for client in [one.result().client for one in made if one.done() and not one.exception()]:
            if inspect.iscoroutinefunction(client.close):
                await client.close()

    async def endpoint(self, tenant: str | None) -> Endpoint:
        tenant = tenant if self.by_tenant else None
        making = self._endpoints.get(tenant)
        if making is None or (making.done() and self._is_spent(making)):
            self._endpoints.pop(tenant, None)
            if len(self._endpoints) >= _MOST_CLIENTS:
                del self._endpoints[next(iter(self._endpoints))]
            making = self._endpoints[tenant] = asyncio.ensure_future(asyncio.to_thread(self._make, tenant))
        return making.result() if making.done() else await asyncio.shield(making)

    def _is_spent(self, made: "asyncio.Future[Endpoint]") -> bool:
        """A tenant may change its key at any time."""
        if made.exception():
            return True
        return self.by_tenant and time.monotonic() - made.result().made_at > _TENANTS_CLIENT_LASTS

    def _make(self, tenant: str | None) -> Endpoint:
        """In a thread, since it is the user's code. The SDK's retries would sleep in a slot; ours wait
        in Redis."""
        try:
            named = "tenant" in inspect.signature(self._factory).parameters
            factory = partial(self._factory, tenant=tenant) if named else self._factory
            client = factory(tenant) if self.by_tenant and not named else factory()
            return Endpoint(client.with_options(max_retries=0))
        except Exception as error:
            raise NoClient(f"client= raised {type(error).__name__}") from error

    async def facts(self, endpoint: Endpoint, model: str) -> Facts:
        if (asked := self._described.get((endpoint.address, model))) is None:
            asked = self._described[endpoint.address, model] = spawn(endpoint.describe(model))
        return asked.result() if asked.done() else await asyncio.shield(asked)


async def _stream_in_thread(events: Any, on_event: OnEvent) -> None:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Any] = asyncio.Queue()
    wanted = True

    def read() -> None:
        try:
            with events:
                for event in events:
                    if not wanted:
                        return
                    loop.call_soon_threadsafe(inbox.put_nowait, event)
        finally:
            loop.call_soon_threadsafe(inbox.put_nowait, None)

    reading = loop.run_in_executor(None, read)
    try:
        while (event := await inbox.get()) is not None:
            on_event(event)
        await reading
    finally:
        wanted = False
        reading.cancel()
