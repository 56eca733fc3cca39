"""An MCP server that lists two tools to a page. With a port, it serves streamable HTTP."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import AudioContent, CallToolResult, ListToolsResult, TextContent, ToolAnnotations

from support.values import png

ODD_SCHEMA = {
    "type": "object",
    "properties": {"top": {"type": "integer"}},
    "oneOf": [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("$filter", "id")],
}


class Paged(MCPServer):
    async def _handle_call_tool(self, context, params):
        if params.name == "find":
            return CallToolResult(content=[], structured_content=params.arguments)
        return await super()._handle_call_tool(context, params)

    async def _handle_list_tools(self, context, params):
        tools, at = await self.list_tools(), int((params and params.cursor) or 0)
        for tool in tools:
            tool.input_schema = ODD_SCHEMA if tool.name == "find" else tool.input_schema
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


@server.tool(structured_output=False)
def find(): ...


@server.tool()
def names() -> list[str]:
    return ["a", "b"]


@server.tool()
def voicemail() -> CallToolResult:
    sound = AudioContent(type="audio", data="A" * 80_000, mime_type="audio/wav")
    return CallToolResult(
        content=[TextContent(type="text", text="One."), sound], structured_content={"from": "Ada"}
    )


@server.tool()
def token(context: Context) -> str:
    return context.request_context.request.headers["authorization"]


server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
