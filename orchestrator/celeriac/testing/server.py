"""The scripted Claude: `POST /v1/messages` on a loopback port."""

import asyncio
import contextlib
import os
import time
from collections import Counter, deque
from typing import Any, Self

import msgspec
from aiohttp import web

from celeriac.testing import rules
from celeriac.testing.history import History, PromptCache, sign
from celeriac.testing.script import Block, Error, Reply, Script, Transcript, pick
from celeriac.testing.stream import block_events, frame
from celeriac_workers.loops import BackgroundLoop

_loop = BackgroundLoop("scripted-claude")
_KEY = "scripted"


class ScriptedClaude:
    """Use it in a `with` block, then give `env` to worker processes or `client` to `Celeriac(client=)`.

    Args:
        script: A function from a `Transcript` to the reply, or a list with a reply per turn.
        strict: Refuse what the API refuses.
        window: The context window in tokens, at four bytes each.
        compact_at: Where threshold compaction sets in, for a request that names no trigger.
        keep: How many of the latest requests stay in `requests`.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        strict: bool = True,
        window: int = 1_000_000,
        compact_at: int = 150_000,
        keep: int = 1000,
        host: str = "127.0.0.1",
        port: int = 0,
    ) -> None:
        self.script, self.strict, self.window, self.compact_at = script, strict, window, compact_at
        self.requests: deque[Transcript] = deque(maxlen=keep)
        self.rejected: list[str] = []
        """Why each refused request was refused, and where the script itself failed."""
        self.open_streams = 0
        self._address = (host, port)
        self._cache = PromptCache()
        self._attempts: Counter[bytes] = Counter()
        self._paused: set[bytes] = set()

    def __enter__(self) -> Self:
        _loop.wait(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        _loop.wait(self._runner.cleanup())

    @property
    def env(self) -> dict[str, str]:
        return {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": _KEY}

    def client(self) -> Any:
        import anthropic

        return anthropic.AsyncAnthropic(
            base_url=self.url, api_key=_KEY, http_client=anthropic.DefaultAioHttpClient()
        )

    async def _start(self) -> None:
        server = web.Server(self._serve, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, *self._address, backlog=2048).start()
        self.url = "http://{}:{}".format(*self._runner.addresses[0][:2])

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            transcript, history = self._read(request, await request.content.read())
            reply = self._choose(transcript, history)
        except rules.Refused as refused:
            reply = refused.error
            self.rejected.append(reply.message)
        if isinstance(reply, Error):
            return web.json_response(reply.body(), status=reply.status, headers=reply.headers)
        self.open_streams += 1
        try:
            return await self._answer(request, transcript, history, reply)
        finally:
            self.open_streams -= 1

    def _read(self, request: web.BaseRequest, raw: bytes) -> tuple[Transcript, History]:
        if (request.method, request.path) != ("POST", "/v1/messages"):
            raise rules.Refused("Not found", 404, "not_found_error")
        rules.check_headers(request.headers, len(raw))
        try:
            body = msgspec.json.decode(raw)
            if self.strict:
                rules.check_shape(
                    body, list(filter(None, request.headers.get("anthropic-beta", "").split(",")))
                )
            history = History(body)
            if self.strict:
                rules.check_history(body, history, self._paused, self.window)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
            raise rules.Refused(f"The request body is not valid: {error!r}") from error
        self._attempts[history.digests[-1]] += 1
        transcript = Transcript(
            body, dict(request.headers), history.prompt, history.turn, self._attempts[history.digests[-1]]
        )
        transcript.usage = self._cache.usage(body, history)
        self.requests.append(transcript)
        return transcript, history

    def _choose(self, transcript: Transcript, history: History) -> Reply | Error:
        if "compaction" in transcript.body:
            return Reply(history.summary(signed=True), "compaction")
        try:
            return pick(self.script, transcript)
        except Exception as error:
            raise rules.Refused(f"The script failed: {error!r}") from error

    def _blocks(self, transcript: Transcript, history: History, reply: Reply) -> list[Block]:
        """The script's blocks with what the API adds: a summary when one is due, thinking, and ids."""
        blocks, prefix, summary = reply.blocks(), history.digests[-1], []
        if "compaction" in transcript.body:
            return blocks
        edits = transcript.body.get("context_management", {}).get("edits", ())
        triggers = [
            e.get("trigger", {}).get("value", self.compact_at)
            for e in edits
            if e["type"].startswith("compact")
        ]
        if triggers and history.tokens[-1] > triggers[0]:
            summary, prefix = [history.summary(signed=False)], history.digests[0]
            transcript.usage["iterations"] = [
                {"type": "compaction", "input_tokens": history.tokens[-1], "output_tokens": 50}
            ]
        if not any(block["type"] == "thinking" for block in blocks):
            blocks.insert(0, {"type": "thinking", "thinking": ""})
        for block in blocks:
            if block["type"] == "thinking":
                block["signature"] = sign(prefix, block["thinking"])
            elif block["type"] == "tool_use":
                block.setdefault("id", f"toolu_{os.urandom(12).hex()}")
        return summary + blocks

    async def _answer(
        self, request: web.BaseRequest, transcript: Transcript, history: History, reply: Reply
    ) -> web.StreamResponse:
        body, blocks = transcript.body, self._blocks(transcript, history, reply)
        stop_reason = reply.stop_reason or (
            "tool_use" if any(b["type"] == "tool_use" for b in blocks) else "end_turn"
        )
        if stop_reason in ("pause_turn", "compaction"):
            self._paused.add(history.digests[-1])
        eager = {tool.get("name") for tool in body.get("tools", ()) if tool.get("eager_input_streaming")}
        size = reply.delta_size or (20 if reply.seconds else None)
        events = [e for i, b in enumerate(blocks) for e in block_events(i, b, size, b.get("name") in eager)]
        length = sum(written for written, _ in events)
        stop = {"stop_reason": stop_reason, "stop_sequence": None, **reply.stop}
        output = {"output_tokens": length // 4 + 1}
        message = {
            "id": f"msg_{os.urandom(12).hex()}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
        }
        self._cache.store(body, history)
        if not body.get("stream"):
            return web.json_response(message | stop | {"content": blocks, "usage": transcript.usage | output})

        message |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": transcript.usage}
        opening = frame({"type": "message_start", "message": message}) + frame({"type": "ping"})
        closing = frame({"type": "message_delta", "delta": stop, "usage": output}) + frame(
            {"type": "message_stop"}
        )
        if reply.breaks_with:
            closing = frame(reply.breaks_with.body()) if isinstance(reply.breaks_with, Error) else b""
        headers = {"content-type": "text/event-stream", "request-id": f"req_{os.urandom(12).hex()}"}
        if not (reply.seconds or reply.hold or reply.breaks_with):
            return web.Response(
                body=b"".join([opening, *(frame(e) for _, e in events), closing]), headers=headers
            )

        response = web.StreamResponse(headers=headers)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(opening)
            due = time.monotonic()
            for written, event in events:
                due += reply.seconds * written / max(length, 1)
                if (early := due - time.monotonic()) > 0.001:
                    await asyncio.sleep(early)
                await response.write(frame(event))
            while reply.hold and not reply.hold():
                await asyncio.sleep(0.01)
            await response.write(closing)
            if reply.breaks_with == "reset" and request.transport:
                request.transport.close()
        return response
