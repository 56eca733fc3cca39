"""An agent's tools as the API is offered them, with the server tools that their options need."""

from collections import Counter
from typing import Any

from celeriac.claude.output import unenforceable
from celeriac.errors import DefinitionError

Offered = dict[str, Any]
MOST_STRICT = 20
_SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}


def check(agent: str, tools: list[Offered]) -> None:
    names = Counter(tool["name"] for tool in tools if "name" in tool)
    if twice := [name for name, count in names.items() if count > 1]:
        raise DefinitionError(f"Agent '{agent}' has two tools named '{twice[0]}'. Rename or remove one.")
    strict = [tool for tool in tools if tool.get("strict")]
    if len(strict) > MOST_STRICT:
        raise DefinitionError(
            f"Agent '{agent}' has {len(strict)} strict tools, and the API takes {MOST_STRICT}."
        )
    for tool in strict:
        if problem := "input_schema" in tool and unenforceable(tool["input_schema"]):
            raise DefinitionError(f"Tool '{tool['name']}' cannot be strict: its schema {problem}.")


def offer(agent: str, tools: list[Offered], params: dict[str, Any]) -> list[Offered]:
    kinds = [tool.get("type") or "" for tool in tools]
    needed: list[Offered] = []
    if any(tool.get("defer_loading") for tool in tools) and not any(
        k.startswith("tool_search") for k in kinds
    ):
        needed.append(_SEARCH)
    callers = {
        caller for tool in tools if "input_schema" in tool for caller in tool.get("allowed_callers", ())
    }
    if callers - {"direct"} and not any(kind.startswith("code_execution") for kind in kinds):
        needed.append({"type": max(callers - {"direct"}), "name": "code_execution"})
    named = {tool.get("mcp_server_name") for tool in tools}
    for server in params.get("mcp_servers") or ():
        if server.get("name") not in named and "tool_configuration" not in server:
            needed.append({"type": "mcp_toolset", "mcp_server_name": server.get("name")})
    check(agent, [*needed, *tools])
    return [*needed, *map(_closed, tools)]


def _closed(tool: Offered) -> Offered:
    if not (tool.get("strict") and "input_schema" in tool):
        return tool
    from anthropic import transform_schema

    return tool | {"input_schema": transform_schema(tool["input_schema"])}
