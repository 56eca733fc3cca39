"""Checking an agent's Messages API parameters when it is defined."""

import difflib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from celeriac.claude.request import MOST_MARKERS, MOST_OUTPUT_TOKENS
from celeriac.errors import DefinitionError
from celeriac_workers.text import repair

_SECRET = "authorization_token"
_ELSEWHERE = {
    "instructions": "system",
    "system_prompt": "system",
    "prompt": "system",
    "output_type": "output",
}
_ELSEWHERE |= {
    "response_format": "output",
    "output_format": "output",
    "max_turns": "budget",
    "toolsets": "tools",
}


def check_params(agent: str, params: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Messages API parameters, refusing now what the API would refuse on every run."""
    problem = None
    if sampling := params.keys() & {"temperature", "top_p", "top_k"}:
        problem = f"the API no longer takes {min(sampling)}=. Remove it"
    elif unknown := min(params.keys() - known, default=None):
        meant = _ELSEWHERE.get(unknown) or next(
            iter(difflib.get_close_matches(unknown, [*known, "output"])), None
        )
        remedy = f"Use {meant}=" if meant else "Correct it, or pass a new API parameter in extra_body="
        problem = f"{unknown}= is no option or API parameter. {remedy}"
    elif isinstance(params.get("betas"), str):
        problem = f"betas= takes a list. Write betas=[{params['betas']!r}]"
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
    if sum("cache_control" in block for block in blocks) > MOST_MARKERS:
        raise DefinitionError(
            f"Agent '{agent}': the API takes {MOST_MARKERS} blocks with cache_control. Unmark some."
        )
    return [block for block in blocks if block["text"].strip()] or None


def _as_json(agent: str, value: Any) -> Any:
    try:
        return msgspec.json.decode(repair(json.dumps(value, ensure_ascii=False, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"Agent '{agent}': its parameters must be plain JSON ({error}).") from error
