"""What an agent is defined as, and the spec that its runs keep of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from celeriac import inputs
from celeriac.builtins import batch
from celeriac.builtins.delegate import SubAgent
from celeriac.claude import params as parameters
from celeriac.claude.prices import price_of
from celeriac.claude.tools import offer
from celeriac.errors import InvalidInput
from celeriac.programs import signatures
from celeriac.programs.tool import RunCode
from celeriac.store.budgets import Budget
from celeriac.store.spec import Spec, digest_of
from celeriac.turn.setup import Setup
from celeriac_workers.engine.schema import Limit
from celeriac_workers.tools.schema import showable
from celeriac_workers.tools.tool import Tool
from celeriac_workers.tools.toolbox import Toolbox, ToolSource

_SLOW_TIMEOUT = 240


class Frozen(NamedTuple):
    spec: Spec
    encoded: bytes
    digest: str


@dataclass
class Definition:
    name: str
    description: str
    system: list[dict[str, Any]] | None
    tools: Sequence["Tool | ToolSource | dict[str, Any]"]
    """Ours, servers that list theirs, and the API's own."""
    setup: Setup
    budget: Budget
    results_bytes: int
    notify: str | None
    limits: tuple[Limit, ...]
    priority: int
    queue: str | None
    economy: bool
    toolbox: Toolbox
    frozen: Frozen | None = field(default=None, init=False)
    """What `freeze` gave, until one of its tools is defined again."""

    @cached_property
    def sub_agents(self) -> list["Definition"]:
        return [tool.agent.definition for tool in self.tools if isinstance(tool, SubAgent)]

    @cached_property
    def context_keys(self) -> set[str]:
        """Those that a limit is counted `per`, here or in a sub-agent."""
        own = (
            tool.options.per if isinstance(tool, Tool) else getattr(tool, "per", None) for tool in self.tools
        )
        return set(filter(None, own)).union(*(agent.context_keys for agent in self.sub_agents))

    def encode_context(self, context: Mapping[str, Any] | None) -> bytes:
        encoded = inputs.encode_context(context)
        given = msgspec.json.decode(encoded or b"{}") if self.context_keys else {}
        if missing := sorted(key for key in self.context_keys if given.get(key) is None):
            raise InvalidInput(
                f"A tool of the agent '{self.name}' has a limit per {missing[0]!r}, and context= does "
                "not say "
                f"whose run this is. Pass context={{{missing[0]!r}: ...}}."
            )
        return encoded

    def unpriced_model(self, model: str | None = None) -> str | None:
        """Here or in a sub-agent. `model` is a run's own."""
        below = (agent.unpriced_model() for agent in self.sub_agents)
        model = model or self.setup.model
        return next(filter(None, below), None) if price_of(model, self.setup.prices) else model

    def freeze(self) -> Frozen:
        """May block, while an MCP server lists its tools."""
        if self.frozen:
            return self.frozen
        tools, theirs = [], []
        for entry in self.tools:
            if isinstance(entry, dict):
                theirs.append(entry)
            else:
                tools += [entry] if isinstance(entry, Tool) else self.toolbox.of_source(entry)
        extra = {
            entry.get("name"): entry
            for entry in theirs
            if entry.get("name") in [t.name for t in tools if t.options.type]
        }
        offered = [entry for entry in theirs if entry.get("name") not in extra]
        library = None
        if runner := next((tool for tool in tools if isinstance(tool, RunCode)), None):
            library, shown = signatures.library(tools)
            extra[runner.name] = {"description": f"{runner.options.description}\n\n{shown}"}
        offered += [tool.definition | extra.get(tool.name, {}) for tool in tools]
        offered = offer(self.name, [*offered, batch.DEFINITION], self.setup.params)
        rules = {tool.name: tool.rules() for tool in tools}
        below = [agent.freeze().spec for agent in self.sub_agents]
        waits = any(
            r.needs_approval or r.ask_if_lost or r.name == "sleep" or (r.timeout or 0) > _SLOW_TIMEOUT
            for r in (rule.member for rule in rules.values())
        )
        spec = Spec(
            system=self.system,
            tools=offered,
            rules=rules,
            shown={tool.name: showable(tool.parameters.schema) for tool in tools},
            library=library,
            slow=waits or bool(below),
            unsafe=not all(rule.member.safe for rule in rules.values()) or any(spec.unsafe for spec in below),
        )
        encoded = msgspec.json.encode(spec)
        self.frozen = Frozen(spec, encoded, digest_of(encoded))
        return self.frozen

    def fingerprint(self) -> str:
        """Changes with anything that Claude is told. May block, while an MCP server lists its tools."""
        setup = self.setup
        told = [
            self.name,
            setup.model,
            parameters.to_store(setup.params),
            setup.output and setup.output.format,
        ]
        return digest_of(msgspec.json.encode([told, self.freeze().digest]))
