"""An MCP server as a source of tools, and its results as ours."""

import base64
import contextlib
import functools
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import mcp
import mcp_types

from celeriac_workers.engine.verdicts import Lost
from celeriac_workers.errors import ConfigError, DefinitionError
from celeriac_workers.loops import BackgroundLoop, PerProcess
from celeriac_workers.text import digest
from celeriac_workers.tools.call import ReportedError
from celeriac_workers.tools.mcp.parameters import SchemaParameters
from celeriac_workers.tools.mcp.session import Session, cause_of
from celeriac_workers.tools.options import check_options
from celeriac_workers.tools.tool import Tool

_loop = BackgroundLoop("celeriac-mcp")  # A session belongs to one loop, which no tool can block.


class McpServer:
    """Put it in an agent's `tools`. The server is first contacted when its tools are needed."""

    def __init__(
        self,
        server: Any,
        prefix: str,
        only: Sequence[str] | None,
        trusted: bool,
        auth: Any,
        headers: Mapping[str, str] | None,
        options: dict[str, Any],
    ) -> None:
        if isinstance(server, str) and not re.match(r"https?://", server):
            server = shlex.split(server)
        if isinstance(server, list | tuple):
            server = mcp.StdioServerParameters(command=str(server[0]), args=[str(a) for a in server[1:]])
        if hasattr(server, "__aenter__") and hasattr(server, "func"):  # Such a transport opens only once.
            server = functools.partial(
                contextlib.asynccontextmanager(server.func), *server.args, **server.kwds
            )
        if (auth or headers) and not isinstance(server, str):
            raise DefinitionError(
                "app.mcp: auth= and headers= need a URL. Give a command its secrets in its environment."
            )
        if (own := options.keys() & {"name", "description", "input_examples"}) and len(only or ()) != 1:
            raise DefinitionError(
                f"app.mcp: {min(own)}= fits only one tool. Use prefix=, or name that one in only=."
            )
        if "type" in options:
            raise DefinitionError(
                "app.mcp: type= binds a function, and a server's tools have their own schemas."
            )
        self.per = check_options({"name": "mcp", **options}).per
        self.queue: str | None = options.get("queue")
        self._prefix, self._only, self._trusted, self._options = prefix, only, trusted, options
        self._session = PerProcess(lambda: Session(server, auth, headers))

    def list_tools(self) -> list[Tool]:
        try:
            listed = _loop.wait(self._session.get().list_tools())
        except Exception as error:
            raise ConfigError(
                f"Cannot list an MCP server's tools ({cause_of(error)}). Check its command or URL."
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
        return Tool(call, check_options(given | self._options), SchemaParameters(listed.input_schema))

    def _map(self, name: str, names: list[str]) -> str:
        """MCP allows dots, slashes and 128 characters. A digest keeps apart names that then collide."""

        def legal(text: str) -> str:
            return re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + text)

        mapped = legal(name)
        collides = mapped != self._prefix + name and sum(legal(other) == mapped for other in names) > 1
        return f"{mapped[:55]}_{digest(name)[:8]}" if collides or len(mapped) > 64 else mapped


def _read(result: mcp_types.CallToolResult) -> Any:
    blocks, data = [_block(content) for content in result.content], result.structured_content
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    if result.is_error:
        raise ReportedError("\n".join(texts))
    if isinstance(data, dict) and data.keys() == {"result"}:  # Servers wrap what is no object.
        data = data["result"]
    if not blocks or data is None:
        return blocks or data
    # Servers repeat the data as text, whole or item by item, for clients that read only text.
    forms = [[data], data] if isinstance(data, list) else [[data]]
    if len(texts) == len(blocks) and any(len(f) == len(texts) and all(map(_spells, texts, f)) for f in forms):
        return data
    return {"content": [block.get("text", block) for block in blocks], "data": data}


def _spells(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except ValueError:
        return False


def _block(content: Any) -> dict[str, Any]:
    content = getattr(content, "resource", content)
    media_type = getattr(content, "mime_type", None) or "unknown"
    if data := getattr(content, "data", None) or getattr(content, "blob", None):
        if media_type.startswith(("text/", "application/json", "image/svg")):
            return {"type": "text", "text": base64.b64decode(data).decode(errors="replace")}
        if media_type.startswith(("image/", "application/pdf")):
            return {"type": "image", "source": {"type": "base64", "data": data}}
        note = f"[Left out: {len(data) * 3 // 4:,} bytes of {media_type}, which Claude cannot read.]"
        return {"type": "text", "text": note}
    text = getattr(content, "text", None)
    return {"type": "text", "text": content.model_dump_json(exclude_none=True) if text is None else text}
