"""One run's own settings: checked, and as plain data, so that they can wait in a scheduled start."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from celeriac import inputs
from celeriac.claude.params import check_system
from celeriac.errors import DefinitionError, InvalidInput
from celeriac.options import RunOptions
from celeriac.store.budgets import Budget

ToolName = str | int | dict[str, Any]
"""A tool's name, an MCP server's place among the app's, or one of the API's own tools."""


class Settings(msgspec.Struct, omit_defaults=True, frozen=True):
    tenant: str | None = None
    labels: dict[str, str] = {}
    system: list[dict[str, Any]] | None = None
    tools: list[ToolName] | None = None
    model: str | None = None
    budget: dict[str, float] = {}
    priority: int | None = None
    economy: bool | None = None


NONE = Settings()


def read(agent: str, options: RunOptions, name_tools: Callable[[Sequence[Any]], list[ToolName]]) -> Settings:
    if not options:
        return NONE
    if unknown := options.keys() - RunOptions.__annotations__:
        raise InvalidInput(
            f"A run has no setting {min(unknown)}=. It takes {', '.join(RunOptions.__annotations__)}."
        )
    system, tools, model = options.get("system"), options.get("tools"), options.get("model")
    budget, priority = options.get("budget"), options.get("priority")
    inputs.expect(
        InvalidInput,
        system=(system, str | Sequence | None),
        tools=(tools, list | tuple | None),
        model=(model, str | None),
        budget=(budget, Budget | None),
        economy=(options.get("economy"), bool | None),
    )
    try:
        blocks = None if system is None else check_system(agent, system) or []
    except DefinitionError as error:
        raise InvalidInput(str(error)) from None
    return Settings(
        tenant=inputs.check_tenant(options.get("tenant")),
        labels=inputs.check_labels(options.get("labels")),
        system=blocks,
        tools=None if tools is None else name_tools(tools),
        model=model or None,
        budget=budget.limits() if budget else {},
        priority=None if priority is None else inputs.check_priority(InvalidInput, priority),
        economy=options.get("economy"),
    )
