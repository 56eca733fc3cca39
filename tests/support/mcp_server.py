"""An MCP server that lists two tools to a page. With a port, it serves streamable HTTP."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ListToolsResult, ToolAnnotations

from support.values import png


class Paged(MCPServer):
    async def _handle_list_tools(self, context, params):
        tools, at = await self.list_tools(), int((params and params.cursor) or 0)
        return ListToolsResult(
            tools=tools[at : at + 2], next_cursor=str(at + 2) if at + 2 < len(tools) else None
        )


server = Paged("test")


@server.tool(name="math.add", annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def picture() -> Image:
    return Image(data=png(4, 4), format="png")


@server.tool()
def broken() -> str:
    raise ToolError("No such record.")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def die_once(mark: str) -> str:
    if not os.path.exists(mark):
        open(mark, "w").close()
        os._exit(1)
    return "survived"


server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
