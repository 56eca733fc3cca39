"""An MCP server's tools as ours. Each process keeps one connection, and reopens it when it breaks."""

import asyncio
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from celeriac_workers.engine.verdicts import Lost
from celeriac_workers.errors import ConfigError, DefinitionError
from celeriac_workers.loops import BackgroundLoop, PerProcess, spawn
from celeriac_workers.tools.call import ReportedError
from celeriac_workers.tools.options import check_options
from celeriac_workers.tools.schema import InvalidArguments, Schema, decode_containers
from celeriac_workers.tools.tool import Tool, digest

try:
    import jsonschema  # type: ignore[import-untyped]
    import mcp
    import mcp_types
except ImportError as missing:
    raise ConfigError("MCP tools need the `mcp` extra: install Celeriac with [mcp].") from missing

_loop = BackgroundLoop("celeriac-mcp")  # A session belongs to one loop, which no tool can block.
_CONNECT_TIMEOUT = 30
_PROBE_TIMEOUT = 10


class McpServer:
    """Put it in an agent's `tools`. The server is first contacted when its tools are needed."""

    def __init__(
        self, server: Any, prefix: str, only: Sequence[str] | None, trusted: bool, options: dict[str, Any]
    ) -> None:
        if isinstance(server, str) and not re.match(r"https?://", server):
            server = shlex.split(server)
        if isinstance(server, list | tuple):
            server = mcp.StdioServerParameters(command=str(server[0]), args=[str(a) for a in server[1:]])
        if (own := options.keys() & {"name", "description"}) and len(only or ()) != 1:
            raise DefinitionError(
                f"app.mcp: {min(own)}= fits only one tool. Use prefix=, or name that one in only=."
            )
        self.per = check_options({"name": "mcp", **options}).per
        self.queue: str | None = options.get("queue")
        self._prefix, self._only, self._trusted, self._options = prefix, only, trusted, options
        self._session = PerProcess(lambda: _Session(server))

    def list_tools(self) -> list[Tool]:
        try:
            listed = _loop.wait(self._session.get().list_tools())
        except Exception as error:
            raise ConfigError(
                f"Cannot list an MCP server's tools ({error!r}). Check its command or URL."
            ) from error
        names = [tool.name for tool in listed]
        if unknown := set(self._only or ()) - set(names):
            raise ConfigError(f"The MCP server has no tool {min(unknown)!r}. It has: {', '.join(names)}.")
        return [self._adapt(tool, names) for tool in listed if self._only is None or tool.name in self._only]

    def _adapt(self, listed: mcp_types.Tool, names: list[str]) -> Tool:
        async def call(**arguments: Any) -> Any:
            result = await _loop.wait_async(self._session.get().call(listed.name, arguments))
            # A server that dies in mid-call is a lost worker: only a safe call runs again.
            return Lost() if result is None else _read(result)

        given: dict[str, Any] = {
            "name": self._map(listed.name, names),
            "description": listed.description or "",
        }
        if self._trusted and (hints := listed.annotations):
            given |= {"read_only": bool(hints.read_only_hint), "idempotent": bool(hints.idempotent_hint)}
        return Tool(call, check_options(given | self._options), _SchemaParameters(listed.input_schema))

    def _map(self, name: str, names: list[str]) -> str:
        """MCP allows dots, slashes and 128 characters. A digest keeps apart names that then collide."""

        def legal(text: str) -> str:
            return re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + text)

        mapped = legal(name)
        collides = mapped != self._prefix + name and sum(legal(other) == mapped for other in names) > 1
        return f"{mapped[:55]}_{digest(name)[:8]}" if collides or len(mapped) > 64 else mapped


class _SchemaParameters:
    def __init__(self, schema: Schema) -> None:
        self.context: list[str] = []
        # The API takes no union at the root of a schema; validation still applies it.
        self.schema: Schema = {"type": "object", "properties": {}}
        self.schema |= {k: v for k, v in schema.items() if k not in ("oneOf", "anyOf", "allOf")}
        self._validator = jsonschema.validators.validator_for(schema)(schema)

    def validate(self, arguments: bytes) -> dict[str, Any]:
        given = decode_containers(self.schema, arguments)
        if problems := [f"{e.json_path}: {e.message}" for e in self._validator.iter_errors(given)]:
            raise InvalidArguments("; ".join(problems[:10]))
        return given


class _Session:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._client: asyncio.Future[mcp.Client] | None = None
        self._keeper: asyncio.Task[None] | None = None

    async def list_tools(self) -> list[mcp_types.Tool]:
        client = await self._connect()
        tools: list[mcp_types.Tool] = []
        cursors: list[str | None] = [None]
        while True:
            page = await client.list_tools(cursor=cursors[-1])
            tools += page.tools
            if page.next_cursor in cursors:
                return tools
            cursors.append(page.next_cursor)

    async def call(self, name: str, arguments: dict[str, Any]) -> mcp_types.CallToolResult | None:
        client = await self._working_client()
        try:
            return await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            if error.code != mcp_types.CONNECTION_CLOSED:
                raise
        return None

    async def _working_client(self) -> mcp.Client:
        """Probe first: a server that died while idle must not cost a call its known outcome."""
        client = await self._connect()
        try:
            await asyncio.wait_for(client.list_tools(cache_mode="bypass"), _PROBE_TIMEOUT)
        except TimeoutError:
            pass  # Busy, not gone.
        except Exception:
            if self._keeper and self._client and self._client.done() and self._client.result() is client:
                self._keeper.cancel()
                self._client = None
            return await self._connect()
        return client

    async def _connect(self) -> mcp.Client:
        if self._client is None or not self._keeper or self._keeper.done():
            self._client = asyncio.get_running_loop().create_future()
            self._keeper = spawn(self._keep_open(self._client))
        return await asyncio.wait_for(asyncio.shield(self._client), _CONNECT_TIMEOUT)

    async def _keep_open(self, opened: asyncio.Future[mcp.Client]) -> None:
        # The client must be entered and left by one task, which outlives any single call.
        try:
            server = self._server
            if isinstance(server, mcp.StdioServerParameters) and sys.__stderr__:
                # Celery and pytest replace `sys.stderr` with objects that a child cannot write to.
                server = mcp.stdio_client(server, errlog=sys.__stderr__)
            async with mcp.Client(server) as client:
                opened.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)


def _read(result: mcp_types.CallToolResult) -> Any:
    blocks = [_block(content) for content in result.content]
    if result.is_error:
        raise ReportedError("\n".join(block["text"] for block in blocks if block["type"] == "text"))
    return blocks or result.structured_content


def _block(content: Any) -> dict[str, Any]:
    content = getattr(content, "resource", content)
    media_type = getattr(content, "mime_type", None) or ""
    data = getattr(content, "data", None) or getattr(content, "blob", None)
    if data and media_type in ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"):
        return {"type": "image", "source": {"type": "base64", "data": data}}
    text = getattr(content, "text", None)
    return {"type": "text", "text": content.model_dump_json(exclude_none=True) if text is None else text}
