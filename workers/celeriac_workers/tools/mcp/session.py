"""A process's one connection to an MCP server, reopened when it breaks."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import Any

import httpx2
import mcp
import mcp_types
from mcp.client.streamable_http import streamable_http_client

from celeriac_workers.loops import spawn
from celeriac_workers.tools.call import ReportedError

_CONNECT_TIMEOUT = 30
_PROBE_TIMEOUT = 10


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class Session:
    def __init__(self, server: Any, auth: Any, headers: Mapping[str, str] | None) -> None:
        self._server, self._auth, self._headers = server, auth, dict(headers or {})
        if isinstance(auth, str):
            self._auth, self._headers["Authorization"] = None, f"Bearer {auth}"
        self._client: asyncio.Future[mcp.Client] | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[mcp.Client | Exception] | None = None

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
        if not self._probe or self._probe.done():  # Calls that come together share one.
            self._probe = spawn(self._working_client())
        if isinstance(client := await asyncio.shield(self._probe), Exception):
            raise ReportedError(
                f"The tool did not run: its MCP server cannot be reached ({cause_of(client)})."
            )
        try:
            return await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            if error.code != mcp_types.CONNECTION_CLOSED:
                raise
        return None

    async def _working_client(self) -> mcp.Client | Exception:
        """Probe first: a server that died while idle must not cost a call its known outcome."""
        try:
            client = await self._connect()
            try:
                await asyncio.wait_for(client.list_tools(cache_mode="bypass"), _PROBE_TIMEOUT)
            except TimeoutError:
                pass  # Busy, not gone.
            except Exception:
                self._close()
                return await self._connect()
            return client
        except Exception as error:
            return error

    def _close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
        self._client = None

    async def _connect(self) -> mcp.Client:
        if self._client is None or not self._keeper or self._keeper.done():
            self._client = asyncio.get_running_loop().create_future()
            self._keeper = spawn(self._keep_open(self._client))
        try:
            return await asyncio.wait_for(asyncio.shield(self._client), _CONNECT_TIMEOUT)
        except Exception:
            self._close()
            raise

    async def _keep_open(self, opened: asyncio.Future[mcp.Client]) -> None:
        # The client must be entered and left by one task, which outlives any single call.
        try:
            async with contextlib.AsyncExitStack() as stack:
                opened.set_result(await stack.enter_async_context(mcp.Client(await self._transport(stack))))
                await asyncio.Event().wait()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        server = self._server
        if isinstance(server, mcp.StdioServerParameters) and sys.__stderr__:
            # Celery and pytest replace `sys.stderr` with objects that a child cannot write to.
            return mcp.stdio_client(server, errlog=sys.__stderr__)
        if self._auth or self._headers:
            http = httpx2.AsyncClient(
                auth=self._auth, headers=self._headers, timeout=httpx2.Timeout(30, read=None)
            )
            return streamable_http_client(server, http_client=await stack.enter_async_context(http))
        return server() if isinstance(server, functools.partial) else server
