"""The Message Batches API, through the SDK's client."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from celeriac.claude.client import Endpoint

_PATH = "/v1/messages/batches"
_WITHOUT_BATCHES = ("Bedrock", "Vertex")
NOT_IN_BATCHES = ("speed", "fallbacks")
_STATUSES = {"invalid_request_error": 400, "request_too_large": 413}


class Result(msgspec.Struct, omit_defaults=True):
    """succeeded, errored, canceled or expired."""

    type: str
    message: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    status: int | None = None
    """Ours, where the whole batch was refused."""


class Line(msgspec.Struct):
    custom_id: str
    result: Result


@dataclass
class BatchError:
    """An errored result, with what `refusals.py` reads of an HTTP error."""

    status_code: int
    type: str
    api_message: str
    error_code: str | None
    request_id: str | None

    @classmethod
    def of(cls, result: Result) -> "BatchError":
        body = result.error or {}
        error = body.get("error") or {}
        kind, code = error.get("type") or "", (error.get("details") or {}).get("error_code")
        status = result.status or _STATUSES.get(kind, 500)
        return cls(status, kind, error.get("message") or "no reason given", code, body.get("request_id"))


def why_not(endpoint: Endpoint, params: Mapping[str, Any]) -> str | None:
    """Why these requests cannot go through batches."""
    name = type(endpoint.client).__name__
    kinds = "".join(kind.__name__ for kind in type(endpoint.client).__mro__)
    if not getattr(endpoint.client.messages, "batches", None) or any(map(kinds.count, _WITHOUT_BATCHES)):
        return f"{name} has no Message Batches, so economy=True cannot hold. Leave it out"
    return unfit(params)


def unfit(params: Mapping[str, Any]) -> str | None:
    name = next(filter(params.get, NOT_IN_BATCHES), None)
    return name and f"Message Batches take no {name}=. Leave that out, or economy=True"


class BatchApi:
    def __init__(self, endpoint: Endpoint, betas: list[str]) -> None:
        self._endpoint, self._client, self._options = endpoint, endpoint.client, endpoint.options(betas)

    async def _ask(self, method: Any, path: str = "", **named: Any) -> Any:
        options = self._options | named.pop("options", {})
        return await self._endpoint.call(method, _PATH + path, cast_to=object, options=options, **named)

    async def create(self, requests: Mapping[str, bytes]) -> str:
        listed = [{"custom_id": name, "params": msgspec.Raw(body)} for name, body in requests.items()]
        body = self._endpoint.body(msgspec.json.encode({"requests": listed}))
        return str((await self._ask(self._client.post, **body))["id"])

    async def get(self, batch: str) -> dict[str, Any]:
        return dict(await self._ask(self._client.get, f"/{batch}"))

    async def cancel(self, batch: str) -> None:
        await self._ask(self._client.post, f"/{batch}/cancel")

    async def made_between(self, earliest: float, latest: float) -> AsyncIterator[dict[str, Any]]:
        """In seconds since 1970. The newest come first."""
        page: dict[str, Any] = {"has_more": True}
        while page["has_more"]:
            params = {"limit": 100} | ({"after_id": page["last_id"]} if "last_id" in page else {})
            page = await self._ask(self._client.get, options={"params": params})
            for batch in page["data"]:
                made = datetime.fromisoformat(batch["created_at"]).timestamp()
                if made < earliest:
                    return
                if made <= latest:
                    yield batch

    async def results(self, batch: str) -> AsyncGenerator[Line, None]:
        """As bytes, since the SDK's models would cost more than the turns that the results are for."""
        endpoint, decode = self._endpoint, msgspec.json.Decoder(Line).decode
        asking = partial(self._client.messages.batches.results, extra_headers=self._options.get("headers"))
        response = (await endpoint.call(asking, batch)).http_response
        chunks = response.aiter_bytes() if endpoint.is_async else response.iter_bytes()
        unread = bytearray()
        try:
            while chunk := await endpoint.call(anext if endpoint.is_async else next, chunks, b""):
                unread += chunk
                if b"\n" in chunk:
                    *lines, unread = unread.split(b"\n")
                    for line in filter(bytearray.strip, lines):
                        yield decode(line)
            if unread.strip():
                yield decode(unread)
        finally:
            await endpoint.call(response.aclose if endpoint.is_async else response.close)
