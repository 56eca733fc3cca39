"""An MCP server's tools as ours."""

from celeriac_workers.errors import ConfigError

try:
    from celeriac_workers.tools.mcp.server import McpServer as McpServer
except ImportError as missing:
    raise ConfigError("MCP tools need the `mcp` extra: install Celeriac with [mcp].") from missing
