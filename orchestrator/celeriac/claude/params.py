"""Checking an agent's Messages API parameters when it is defined."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from celeriac.claude.steps import MOST_OUTPUT_TOKENS
from celeriac.errors import DefinitionError
from celeriac_workers.text import repair

_SECRET = "authorization_token"
_PARAMS = frozenset(
    "max_tokens tool_choice thinking output_config cache_control container metadata stop_sequences "
    "service_tier "
    "speed inference_geo diagnostics context_management mcp_servers fallbacks billing_policy "
    "server_timeout_minutes betas extra_body".split()
)


def check_params(agent: str, params: dict[str, Any]) -> dict[str, Any]:
    """Messages API parameters, refusing now what the API would refuse on every run."""
    problem = None
    if sampling := params.keys() & {"temperature", "top_p", "top_k"}:
        problem = f"the API no longer takes {min(sampling)}=. Remove it"
    elif unknown := params.keys() - _PARAMS:
        problem = f"{min(unknown)}= is no option or API parameter. Correct it, or pass it in extra_body="
    elif not isinstance(limit := params.get("max_tokens", 1), int) or not 0 < limit <= MOST_OUTPUT_TOKENS:
        problem = f"max_tokens must be from 1 to {MOST_OUTPUT_TOKENS}"
    elif (params.get("tool_choice") or {}).get("type") in ("any", "tool"):
        problem = "a forced tool_choice would never let a run end. Use 'auto'"
    if problem:
        raise DefinitionError(f"Agent '{agent}': {problem}.")
    extra = params.pop("extra_body", {})
    return dict(_as_json(agent, params | extra))


def to_store(params: dict[str, Any]) -> str:
    """Without the tokens of MCP servers, which stay on the workers as the API key does."""
    if servers := params.get("mcp_servers"):
        params = params | {"mcp_servers": [{k: v for k, v in s.items() if k != _SECRET} for s in servers]}
    return msgspec.json.encode(params).decode()


def from_store(stored: str, present: dict[str, Any]) -> dict[str, Any]:
    """With the tokens that the agent's `present` parameters have for the same servers."""
    params = msgspec.json.decode(stored, type=dict[str, Any])
    tokens = {(s.get("name"), s.get("url")): s.get(_SECRET) for s in present.get("mcp_servers") or ()}
    for server in params.get("mcp_servers") or ():
        if token := tokens.get((server.get("name"), server.get("url"))):
            server[_SECRET] = token
    return params


def check_system(agent: str, system: str | Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]] | None:
    blocks = _as_json(agent, [{"type": "text", "text": system}] if isinstance(system, str) else system or [])
    if not all(isinstance(block, dict) and isinstance(block.get("text"), str) for block in blocks):
        raise DefinitionError(f"Agent '{agent}': system= takes text or a list of text blocks.")
    return [block for block in blocks if block["text"].strip()] or None


def _as_json(agent: str, value: Any) -> Any:
    try:
        return msgspec.json.decode(repair(json.dumps(value, ensure_ascii=False, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"Agent '{agent}': its parameters must be plain JSON ({error}).") from error
