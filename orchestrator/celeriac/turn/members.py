"""One valid call as a member of a round: its rules, its limits, and its label in Flower."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.store.run_store import RunStore
from celeriac.store.spec import Spec
from celeriac.turn import references
from celeriac.turn.plan import Planner
from celeriac_workers.engine.jobs import Member
from celeriac_workers.text import repair, shorten
from celeriac_workers.tools.call import ToolError, invalid, verdict_for
from celeriac_workers.tools.schema import InvalidArguments
from celeriac_workers.tools.tool import Tool, digest

TURN_QUEUE = " turns"
"""Stands for the turn queue in a tool's rules, whatever that queue is called."""


class Members:
    def __init__(
        self,
        store: RunStore,
        run_id: str,
        spec: Spec,
        tools: dict[str, Tool],
        queue_for: Callable[[str], str],
    ) -> None:
        self._store, self._run_id, self._spec = store, run_id, spec
        self._tools, self._queue_for = tools, queue_for
        self._rules: dict[str, Member] = {}
        self._results: dict[str, Any] = {}

    def planner(self) -> Planner:
        return Planner(list(self._spec.rules), self._member_for, self._load_result)

    async def _member_for(self, name: str, arguments: dict[str, Any], encoded: bytes) -> Member:
        rules = self._rules.get(name) or await self._rules_for(name)
        member = replace(rules, summary=_summary(arguments, self._spec.shown[name]))
        # Keys are read here and not on the worker, because they fix the order of the calls.
        if member.key and (tool := self._tools.get(name)):
            try:
                member.key = tool.key_for(encoded)
            except InvalidArguments as error:
                return Member(name, error=invalid(tool, error))
            except Exception as error:
                return Member(
                    name,
                    error=f"The tool did not run: its key= raised {verdict_for(error).blobs[0].decode()}",
                )
        return member

    async def _rules_for(self, name: str) -> Member:
        tool = self._tools.get(name)
        rules = tool.rules() if tool else self._spec.rules[name]
        rules = replace(rules, queue=self._queue_for(rules.queue))
        if rules.gate and rules.gate.per:
            [context] = await self._store.values(("GET", f"shared:{self._run_id}"))
            tenant = msgspec.json.decode(context or b"{}").get(rules.gate.per)
            rules.gate = replace(rules.gate, name=f"{name}:{digest(tenant)}")
        self._rules[name] = rules
        return rules

    async def _load_result(self, name: str) -> Any:
        if name not in self._results:
            job = await references.find(self._store, self._run_id, name)
            if job.failure:
                raise ToolError(f"The call {name} failed, so it has no values to take.")
            [[output]] = await self._store.job_data([job.id], "out")
            self._results[name] = msgspec.json.decode(output)
        return self._results[name]


def _summary(arguments: dict[str, Any], shown: list[str]) -> str:
    """Only plain values of parameters that are known to be no secret; a container might hide one."""

    def brief(value: Any) -> str:
        if isinstance(value, list | dict):
            return "[…]" if isinstance(value, list) else "{…}"
        return repr(shorten(value, 40) if isinstance(value, str) else value)

    return repair(
        shorten(", ".join(f"{name}={brief(arguments[name])}" for name in shown if name in arguments), 120)
    )
