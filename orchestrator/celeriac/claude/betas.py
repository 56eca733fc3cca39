"""The beta headers that a request's features need."""

from collections.abc import Iterable, Iterator
from typing import Any

THRESHOLD, SUMMARIZE = "compact-2026-01-12", "compact-2026-09-04"
_OF_FIELDS = {
    "compaction": SUMMARIZE,
    "fallbacks": "server-side-fallback-2026-07-01",
    "billing_policy": "user-profiles-billing-2026-10-01",
    "server_timeout_minutes": "resumption-2026-10-08",
}
_OF_TOOLS = {
    "advisor_20260301": "advisor-tool-2026-03-01",
    "computer_20241022": "computer-use-2024-10-22",
    "computer_20250124": "computer-use-2025-01-24",
    "computer_20251124": "computer-use-2025-11-24",
    "code_execution_20250522": "code-execution-2025-05-22",
}


def for_request(body: dict[str, Any], given: Iterable[str]) -> list[str]:
    """Where the user names another version of a beta, that one stands."""
    given = list(given)
    families = {_family(beta) for beta in given} - {"compact"}  # Its two versions are two features.
    return list(dict.fromkeys([*given, *(beta for beta in _needed(body) if _family(beta) not in families)]))


def _family(beta: str) -> str:
    return beta[: -len("-2026-01-01")]


def _needed(body: dict[str, Any]) -> Iterator[str]:
    yield from (beta for field, beta in _OF_FIELDS.items() if field in body)
    yield from (_OF_TOOLS[tool["type"]] for tool in body["tools"] if tool.get("type") in _OF_TOOLS)
    for edit in body.get("context_management", {}).get("edits", ()):
        yield THRESHOLD if edit.get("type", "").startswith("compact") else "context-management-2025-06-27"
    if servers := body.get("mcp_servers"):
        is_old_form = any("tool_configuration" in server for server in servers)
        yield "mcp-client-2025-04-04" if is_old_form else "mcp-client-2025-11-20"
    if body.get("speed") == "fast":
        yield "fast-mode-2026-02-01"
    if "task_budget" in body.get("output_config", {}):
        yield "task-budgets-2026-03-13"
    if "block_binding" in body.get("thinking", {}):
        yield "thinking-binding-controls-2026-08-01"
