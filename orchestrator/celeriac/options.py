"""The keywords of `app.agent` and of `start`, for editors and type checkers."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict
from uuid import UUID

from celeriac.store.budgets import Budget

System = str | Sequence[Mapping[str, Any]]
Tenant = str | int | UUID
Labels = Mapping[str, str | int | UUID]
_Object = Mapping[str, Any] | None


class RunOptions(TypedDict, total=False):
    """What a run can have in place of its agent's settings. None leaves one as it is."""

    tenant: Tenant | None
    labels: Labels | None
    system: System | None
    tools: Sequence[Any] | None
    model: str | None
    budget: Budget | None
    priority: int | None
    economy: bool | None


class AgentOptions(TypedDict, total=False):
    tools: Sequence[Any]
    system: System | None
    model: str
    budget: Budget | None
    description: str
    notify: Any
    results_bytes: int
    concurrency: int | None
    rate: float | str | None
    priority: int
    queue: str | None
    economy: bool

    # The Messages API's own parameters.
    max_tokens: int
    tool_choice: _Object
    thinking: _Object
    output_config: _Object
    cache_control: _Object
    container: str | _Object
    metadata: _Object
    stop_sequences: Sequence[str] | None
    service_tier: Literal["auto", "standard_only"] | None
    speed: Literal["standard", "fast"] | None
    inference_geo: str | None
    diagnostics: _Object
    context_management: _Object
    mcp_servers: Sequence[Mapping[str, Any]] | None
    fallbacks: Literal["default"] | Sequence[Mapping[str, Any]] | None
    billing_policy: _Object
    server_timeout_minutes: int | None
    betas: Sequence[str]
    extra_body: Mapping[str, Any]
