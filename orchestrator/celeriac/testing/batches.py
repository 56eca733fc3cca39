"""The scripted Claude's Message Batches API."""

import asyncio
import json
import os
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from celeriac.testing.rules import Refused
from celeriac.testing.script import EXPIRED, Error
from celeriac_workers.loops import spawn

PATH = "/v1/messages/batches"
MAX_BODY = 256_000_000
_OUTCOMES = ("succeeded", "errored", "canceled", "expired")


@dataclass
class Batch:
    key: str
    requests: list[dict[str, Any]]
    id: str = field(default_factory=lambda: f"msgbatch_{os.urandom(12).hex()}")
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    status: str = "in_progress"
    cancelled: bool = False
    results: list[tuple[str, str]] = field(default_factory=list)
    """Each outcome, and its line."""
    size: int = 0

    def described(self, url: str) -> dict[str, Any]:
        is_over = self.status == "ended"
        counts = dict.fromkeys(_OUTCOMES, 0) | {"processing": 0 if is_over else self.size}
        for outcome, _ in self.results if is_over else ():
            counts[outcome] += 1
        return {
            "id": self.id,
            "type": "message_batch",
            "processing_status": self.status,
            "request_counts": counts,
            "created_at": self.created.isoformat(),
            "expires_at": (self.created + timedelta(days=1)).isoformat(),
            "results_url": f"{url}{PATH}/{self.id}/results" if is_over else None,
        }


class Batches:
    """`answer` gives the message or the error for one request and the batch's headers."""

    def __init__(self, answer: Callable[[Any, Mapping[str, str]], dict[str, Any] | Error]) -> None:
        self._answer = answer
        self.made: list[Batch] = []
        self.hold: Callable[[], object] = lambda: True
        """Set it to keep batches in progress until this is true."""
        self.on_create: Callable[[Batch], Error | None] = lambda batch: None
        """Set it to answer with an error. With a status of 500, the batch is made all the same."""

    def serve(self, request: Any, key: str, url: str) -> dict[str, Any] | bytes:
        own = {batch.id: batch for batch in reversed(self.made) if batch.key == key}
        match request.method, request.path.removeprefix(PATH).split("/")[1:]:
            case "POST", []:
                return self._create(request, key).described(url)
            case "GET", []:
                query = {name: values[0].decode() for name, values in request.query_arguments.items()}
                first = list(own).index(query["after_id"]) + 1 if "after_id" in query else 0
                page = list(own)[first : first + int(query.get("limit", 20))]
                ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
                listed = [own[one].described(url) for one in page]
                return {"data": listed, "has_more": first + len(page) < len(own), **ends}
            case "GET", [one] if one in own:
                return own[one].described(url)
            case "POST", [one, "cancel"] if one in own:
                if own[one].status == "in_progress":
                    own[one].status, own[one].cancelled = "canceling", True
                return own[one].described(url)
            case "GET", [one, "results"] if one in own and own[one].status == "ended":
                return "".join(f"{line}\n" for _, line in own[one].results).encode()
        raise Refused("Not found", 404, "not_found_error")

    def _create(self, request: Any, key: str) -> Batch:
        requests = json.loads(request.body)["requests"]
        names = {one["custom_id"] for one in requests}
        if not 0 < len(names) == len(requests) <= 100_000:
            raise Refused("requests: 1 to 100,000 are needed, each with its own custom_id")
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in names):
            raise Refused("custom_id: String should match pattern '^[a-zA-Z0-9_-]{1,64}$'")
        batch = Batch(key, requests, size=len(requests))
        error = self.on_create(batch)
        if not error or error.status == 500:
            self.made.append(batch)
            spawn(self._process(batch, request.headers))
        if error:
            raise Scripted(error)
        return batch

    async def _process(self, batch: Batch, headers: Mapping[str, str]) -> None:
        while not (batch.cancelled or self.hold()):
            await asyncio.sleep(0.01)
        random.Random(batch.size).shuffle(batch.requests)
        while batch.requests:
            request = batch.requests.pop()
            result = (
                {"type": "canceled"} if batch.cancelled else _result(self._answer(request["params"], headers))
            )
            line = json.dumps({"custom_id": request["custom_id"], "result": result}, ensure_ascii=False)
            batch.results.append((result["type"], line))
            await asyncio.sleep(0)
        batch.status = "ended"


class Scripted(Exception):
    """Holds an `Error` that the test asked for."""


def _result(answer: dict[str, Any] | Error) -> dict[str, Any]:
    if not isinstance(answer, Error):
        return {"type": "succeeded", "message": answer}
    return {"type": "expired"} if answer is EXPIRED else {"type": "errored", "error": answer.body()}
