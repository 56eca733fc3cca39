"""The scripted Claude: the Messages, Message Batches and Models APIs, on a loopback port."""

import contextlib
import json
import os
import traceback
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, Self

import msgspec
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPHeaders, HTTPServerRequest, ResponseStartLine
from tornado.iostream import StreamClosedError
from tornado.netutil import bind_sockets

from celeriac.testing import batches, rules
from celeriac.testing.buckets import Buckets
from celeriac.testing.history import History, PromptCache, sign
from celeriac.testing.models import Model
from celeriac.testing.script import Block, Error, Reply, Script, Transcript, pick
from celeriac.testing.stream import stream
from celeriac_workers.loops import BackgroundLoop, spawn

_loop = BackgroundLoop("scripted-claude")
_KEY = "scripted"


class ScriptedClaude:
    """Use it in a `with` block, then give `env` to worker processes or `client` to `Celeriac(client=)`.

    Args:
        script: A function from a `Transcript` to the reply, or a list with a reply per turn.
        strict: Refuse what the API refuses.
        window: The context window in tokens, at four bytes each. By default the model's.
        compact_at: Where threshold compaction sets in, for a request that names no trigger.
        keep: How many of the latest requests stay in `requests`.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        strict: bool = True,
        window: int | None = None,
        compact_at: int = 150_000,
        keep: int = 1000,
        host: str = "127.0.0.1",
        port: int = 0,
    ) -> None:
        self.script, self.strict, self.window, self.compact_at = script, strict, window, compact_at
        self.requests: deque[Transcript] = deque(maxlen=keep)
        self.rejected: list[str] = []
        """Why each refused request was refused, and where the script itself failed."""
        self.summarize: Callable[[Transcript], Reply | Error | None] = lambda transcript: None
        """Set it to give another answer to a request for a summary."""
        self.limits: Buckets | None = None
        """Set it to enforce rate limits, and to report them in headers."""
        self.batches = batches.Batches(self._answer_in_batch)
        self.billed: Counter[tuple[str, str]] = Counter()
        """Tokens by service tier and kind."""
        self.open_streams = 0
        self._address = (host, port)
        self._cache = PromptCache()
        self._attempts: Counter[bytes] = Counter()
        self._paused: set[bytes] = set()

    def __enter__(self) -> Self:
        _loop.wait(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        _loop.wait(self._stop())

    @property
    def env(self) -> dict[str, str]:
        return {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": _KEY}

    def client(self) -> Any:
        import anthropic

        return anthropic.AsyncAnthropic(base_url=self.url, api_key=_KEY)

    async def _start(self) -> None:
        def accept(request: HTTPServerRequest) -> None:
            connection: Any = request.connection
            connection.stream.set_nodelay(True)
            connection.set_close_callback(spawn(self._serve(request, connection)).cancel)

        host, port = self._address
        sockets = bind_sockets(port, host, backlog=2048)
        self._server = HTTPServer(accept, max_buffer_size=2 * batches.MAX_BODY)
        self._server.add_sockets(sockets)
        self.url = f"http://{host}:{sockets[0].getsockname()[1]}"

    async def _stop(self) -> None:
        self._server.stop()
        await self._server.close_all_connections()

    async def _serve(self, request: HTTPServerRequest, connection: Any) -> None:
        if request.method == "GET" and (model := Model.named(request.path.removeprefix("/v1/models/"))):
            return _send_json(connection, 200, model.described(), {})
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "")
        if request.path.startswith(batches.PATH):
            return self._serve_batches(request, key, connection)
        try:
            if (request.method, request.path) != ("POST", "/v1/messages"):
                raise rules.Refused("Not found", 404, "not_found_error")
            rules.check_headers(request.headers, len(request.body))
            transcript, history = self._read(request.body, request.headers)
            account, usage = (key, transcript.body.get("model")), transcript.usage
            uncached = usage["input_tokens"] + usage.get("cache_creation_input_tokens", 0)
            reply = (self.limits and self.limits.admit(account, uncached)) or self._choose(
                transcript, history
            )
        except rules.Refused as refused:
            reply = self._note(refused)
        if isinstance(reply, Error):
            return _send_json(connection, reply.status, reply.body(), reply.headers)
        message = self._message(transcript, history, reply)
        headers = self.limits.headers(account) if self.limits else {}
        if self.limits:
            self.limits.take(account, {"output-tokens": message["usage"]["output_tokens"]})
        if not transcript.body.get("stream"):
            return _send_json(connection, 200, message, headers)
        self.open_streams += 1
        try:
            with contextlib.suppress(StreamClosedError):
                chunks = stream(message, reply, transcript.body.get("tools", ()))
                _begin(connection, 200, {"content-type": "text/event-stream", **headers}, await anext(chunks))
                async for chunk in chunks:
                    await connection.write(chunk)
                connection.close() if reply.breaks_with == "reset" else connection.finish()
        finally:
            self.open_streams -= 1

    def _note(self, refused: rules.Refused) -> Error:
        # Nobody can know beforehand what will not fit, so that is no fault of the client's.
        self.rejected += [refused.error.message] * ("prompt is too long" not in refused.error.message)
        return refused.error

    def _serve_batches(self, request: HTTPServerRequest, key: str, connection: Any) -> None:
        try:
            rules.check_headers(request.headers, len(request.body), batches.MAX_BODY)
            answer = self.batches.serve(request, key, self.url)
        except (rules.Refused, batches.Scripted) as stopped:
            error = self._note(stopped) if isinstance(stopped, rules.Refused) else stopped.args[0]
            return _send_json(connection, error.status, error.body(), error.headers)
        if isinstance(answer, dict):
            return _send_json(connection, 200, answer, {})
        _begin(connection, 200, {"content-type": "application/binary"}, answer)
        connection.finish()

    def _answer_in_batch(self, params: Any, headers: Mapping[str, str]) -> dict[str, Any] | Error:
        try:
            if refused := params.keys() & {"stream", "speed", "fallbacks"}:
                raise rules.Refused(f"{min(refused)}: not supported in batches")
            transcript, history = self._read(msgspec.json.encode(params), headers)
            reply = self._choose(transcript, history)
        except rules.Refused as refusal:
            return self._note(refusal)
        transcript.usage["service_tier"] = "batch"
        return reply if isinstance(reply, Error) else self._message(transcript, history, reply)

    def _read(self, encoded: bytes, headers: Mapping[str, str]) -> tuple[Transcript, History]:
        try:
            body = msgspec.json.decode(encoded)
            betas, version = headers.get("anthropic-beta", "").split(","), headers["anthropic-version"]
            model = self.strict and rules.check_shape(body, betas, version)
            history = History(body)
            if model:
                rules.check_history(body, history, self._paused, model, self.window or model.window)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
            raise rules.Refused(f"The request body is not valid: {error!r}") from error
        self._attempts[history.digests[-1]] += 1
        transcript = Transcript(
            body, dict(headers), history.prompt, history.turn, self._attempts[history.digests[-1]]
        )
        transcript.usage = self._cache.usage(body, history)
        self.requests.append(transcript)
        return transcript, history

    def _choose(self, transcript: Transcript, history: History) -> Reply | Error:
        if "compaction" in transcript.body:
            return self.summarize(transcript) or Reply(history.summary(signed=True), "compaction")
        if transcript.body.get("tool_choice") == {"type": "none"} and transcript.text.startswith("Summarize"):
            return self.summarize(transcript) or Reply(history.summary(signed=False)["content"])
        try:
            return pick(self.script, transcript)
        except Exception as error:
            raise rules.Refused(f"The script failed:\n{traceback.format_exc(-2)}") from error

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
        if not (reply.whole or any(block["type"] == "thinking" for block in blocks)):
            blocks.insert(0, {"type": "thinking", "thinking": ""})
        for block in blocks:
            if block["type"] == "thinking":
                block["signature"] = sign(prefix, block["thinking"])
            elif block["type"] == "tool_use":
                block.setdefault("id", f"toolu_{os.urandom(12).hex()}")
        return summary + blocks

    def _message(self, transcript: Transcript, history: History, reply: Reply) -> dict[str, Any]:
        blocks = self._blocks(transcript, history, reply)
        calls = any(block["type"] == "tool_use" for block in blocks)
        stop_reason = reply.stop_reason or ("tool_use" if calls else "end_turn")
        if stop_reason in ("pause_turn", "compaction"):
            self._paused.add(history.digests[-1])
        self._cache.store(transcript.body, history)
        usage = transcript.usage | {"output_tokens": len(json.dumps(blocks)) // 4, **reply.usage}
        tier = str(usage.get("service_tier", "standard"))
        self.billed.update({(tier, name): count for name, count in usage.items() if name.endswith("_tokens")})
        return {
            "id": f"msg_{os.urandom(12).hex()}",
            "type": "message",
            "role": "assistant",
            "model": transcript.body["model"],
            "content": blocks,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage,
            **reply.stop,
        }


def _begin(connection: Any, status: int, headers: Mapping[str, str], body: bytes) -> None:
    fields = HTTPHeaders({"request-id": f"req_{os.urandom(12).hex()}", **headers})
    connection.write_headers(ResponseStartLine("HTTP/1.1", status, "Scripted"), fields, body)


def _send_json(connection: Any, status: int, body: Any, headers: Mapping[str, str]) -> None:
    _begin(connection, status, {"content-type": "application/json", **headers}, json.dumps(body).encode())
    connection.finish()
