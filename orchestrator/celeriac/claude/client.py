"""Streaming one request through the SDK, with whichever client the app was given."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import msgspec

from celeriac.claude.request import Request, for_partner_cloud
from celeriac.claude.steps import NoClient

ClientFactory = Callable[[], Any]
OnEvent = Callable[[dict[str, Any]], None]


def default_client() -> Any:
    import anthropic

    return anthropic.AsyncAnthropic()


def has_credentials(factory: ClientFactory) -> bool:
    """A guess, for `celeriac doctor`. A client that the user makes brings its own."""
    variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_PROFILE")
    return factory is not default_client or any(map(os.environ.get, variables))


class Claude:
    """Lives on the engine loop. The SDK is imported only by processes that take turns."""

    def __init__(self, factory: ClientFactory) -> None:
        self._factory = factory
        self._client: Any = None
        self._making = asyncio.Lock()

    def forget_client(self) -> None:
        """So that the next request reads its credentials afresh."""
        self._client = None

    async def close(self) -> None:
        client, self._client = self._client, None
        if client and asyncio.iscoroutinefunction(client.close):
            await client.close()

    async def _make_client(self) -> Any:
        async with self._making:
            try:
                # In a thread, since it is the user's code. The SDK's retries would sleep in a slot; ours
                # wait in Redis.
                self._client = self._client or await asyncio.to_thread(
                    lambda: self._factory().with_options(max_retries=0)
                )
            except Exception as error:
                raise NoClient(repr(error)) from error
            return self._client

    async def stream(self, request: Request, on_event: OnEvent) -> None:
        import anthropic

        client = self._client or await self._make_client()
        # Events stay plain dicts: the SDK's models cost more than the rest of a turn, and its
        # accumulator is quadratic in a long tool call.
        arguments: dict[str, Any] = {"cast_to": object, "stream": True}
        arguments["options"] = (
            {"headers": {"anthropic-beta": ",".join(request.betas)}} if request.betas else {}
        )
        if type(client) in (anthropic.Anthropic, anthropic.AsyncAnthropic):
            arguments["content"] = msgspec.json.encode(request.body)
        else:
            arguments["body"] = for_partner_cloud(request.body)

        if not asyncio.iscoroutinefunction(client.post):
            return await _stream_in_thread(
                lambda: client.post("/v1/messages", stream_cls=anthropic.Stream[object], **arguments),
                on_event,
            )
        async with await client.post(
            "/v1/messages", stream_cls=anthropic.AsyncStream[object], **arguments
        ) as events:
            async for event in events:
                on_event(event)


async def _stream_in_thread(open_stream: Callable[[], Any], on_event: OnEvent) -> None:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Any] = asyncio.Queue()
    wanted = True

    def read() -> None:
        try:
            with open_stream() as events:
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
