"""Checking an agent's Messages API parameters when it is defined."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from celeriac.claude.steps import MOST_OUTPUT_TOKENS
from celeriac.errors import DefinitionError
from celeriac_workers.text import repair

_PARAMS = frozenset(
    "max_tokens tool_choice thinking output_config cache_control container metadata stop_sequences "
    "service_tier "
    "speed inference_geo diagnostics context_management mcp_servers fallbacks billing_policy "
    "server_timeout_minutes betas extra_body".split()
)


def check_params(agent: str, model: str, params: dict[str, Any]) -> dict[str, Any]:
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
    return dict(_as_json(agent, {"model": model, **params, **extra}))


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
