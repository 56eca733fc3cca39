"""One valid call as a member of a round: its rules, its limits, and its label in Flower."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.store.run_store import RunStore
from celeriac.store.spec import Spec
from celeriac.turn import references
from celeriac.turn.plan import Planner
from celeriac_workers.engine.schema import Member
from celeriac_workers.text import repair, shorten
from celeriac_workers.tools.call import ToolError, invalid, verdict_for
from celeriac_workers.tools.schema import InvalidArguments
from celeriac_workers.tools.tool import Rules, Tool, digest, key_limit


class Members:
    def __init__(
        self,
        store: RunStore,
        run_id: str,
        spec: Spec,
        tools: dict[str, Tool],
        queue_for: Callable[[Rules], str],
    ) -> None:
        self._store, self._run_id, self._spec = store, run_id, spec
        self._tools, self._queue_for = tools, queue_for
        self._rules: dict[str, Rules] = {}
        self._results: dict[str, Any] = {}

    def planner(self) -> Planner:
        return Planner(list(self._spec.rules), self._member_for, self._load_result)

    async def _member_for(self, name: str, arguments: dict[str, Any], encoded: bytes) -> Member:
        rules = self._rules.get(name) or await self._rules_for(name)
        member = replace(rules.member, summary=_summary(arguments, self._spec.shown[name]))
        if not rules.has_key:
            return member
        # Keys are read here and not on the worker, because they fix the order of the calls.
        key: str | None = name
        if tool := self._tools.get(name):
            try:
                key = tool.key_for(encoded)
            except InvalidArguments as error:
                return Member(name=name, invalid=invalid(tool, error))
            except Exception as error:
                return Member(
                    name=name, invalid=f"The tool did not run: its key= raised {verdict_for(error).text}"
                )
        return replace(member, limits=(key_limit(key), *member.limits)) if key else member

    async def _rules_for(self, name: str) -> Rules:
        tool = self._tools.get(name)
        rules = tool.rules() if tool else self._spec.rules[name]
        member = replace(rules.member, queue=self._queue_for(rules))
        if rules.per:
            context = await self._store.runs.context(await self._store.runs.get(self._run_id))
            share = digest(msgspec.json.decode(context or b"{}").get(rules.per))
            member.limits = tuple(replace(limit, name=f"{name}:{share}") for limit in member.limits)
        self._rules[name] = replace(rules, member=member)
        return self._rules[name]

    async def _load_result(self, name: str) -> Any:
        if name not in self._results:
            job = await references.find(self._store, self._run_id, name)
            if job.failure:
                raise ToolError(f"The call {name} failed, so it has no values to take.")
            self._results[name] = msgspec.json.decode(await self._store.calls.value(job, "out"))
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
