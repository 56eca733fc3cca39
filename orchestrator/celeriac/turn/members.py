"""One valid call as a member of a round: its rules, its limits, and its label in Flower."""

import asyncio
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.store.figures import chain_by_key
from celeriac.store.run_store import RunStore
from celeriac.store.spec import Spec
from celeriac.store.turns import TurnClaim
from celeriac.turn import references
from celeriac.turn.hooks import load_context
from celeriac.turn.plan import Planner
from celeriac.turn.setup import Setup, withdrawn
from celeriac_workers.engine.schema import Member
from celeriac_workers.text import digest, repair, shorten
from celeriac_workers.tools.call import ToolError, invalid, verdict_for
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.schema import InvalidArguments
from celeriac_workers.tools.tool import Rules, key_limit


class Members:
    def __init__(self, store: RunStore, claim: TurnClaim, spec: Spec, setup: Setup) -> None:
        self._store, self._run_id, self._spec, self._setup = store, claim.scope, spec, setup
        self._claim, self._since = claim, (claim.grant.created, claim.grant.config.own_tools)
        self._rules: dict[str, Rules] = {}
        self._results: dict[str, Any] = {}

    def planner(self) -> Planner:
        return Planner(self._spec.rules, self._member_for, self._load_result)

    async def lacks_a_key(self) -> str | None:
        """A tool with `key=` that this worker does not have. It must leave the turn to one that has."""
        setup = self._setup
        keyed = [
            name for name, rules in self._spec.rules.items() if rules.has_key and name not in setup.tools
        ]
        if keyed:
            await asyncio.to_thread(setup.list_sources)
        lacking = (name for name in keyed if name not in setup.tools)
        return next((name for name in lacking if not setup.has_withdrawn(name, *self._since)), None)

    async def read_keys(self, planner: Planner) -> None:
        """Here and not on the worker, because they fix the order of the calls. In a thread, as it is
        users' code."""
        keyed = [member for member in planner.members if member.limits and member.limits[0].is_key]
        if keyed:
            if any(self._setup.tools[member.name].key_takes_context for member in keyed):
                await load_context(self._store, self._claim)
            await asyncio.to_thread(self._read_keys, keyed, planner.inputs)
            chain_by_key(keyed)

    def _read_keys(self, members: list[Member], inputs: list[bytes]) -> None:
        for member in members:
            self._read_key(member, inputs[member.index or 0])

    def _read_key(self, member: Member, encoded: bytes) -> None:
        tool, member.limits = self._setup.tools[member.name], member.limits[1:]
        try:
            if key := tool.key_for(encoded, Context(self._claim, None)):
                member.limits = (key_limit(key), *member.limits)
        except InvalidArguments as error:
            member.invalid = invalid(tool, error, member.shape != tool.shape)
        except BaseException as error:
            member.invalid = f"The tool did not run: its key= raised {verdict_for(error).text}"

    async def _member_for(self, name: str, arguments: dict[str, Any], encoded: bytes) -> Member:
        rules = self._rules.get(name) or await self._rules_for(name)
        return replace(rules.member, summary=_summary(arguments, self._spec.shown[name]))

    async def _rules_for(self, name: str) -> Rules:
        tool = self._setup.tools.get(name)
        if self._setup.has_withdrawn(name, *self._since):
            raise ToolError(withdrawn(name))
        rules = tool.rules() if tool else self._spec.rules[name]
        member = replace(
            rules.member, queue=self._setup.queue_for(rules), shape=self._spec.rules[name].member.shape
        )
        if hooks := self._setup.call_hooks:
            member.wants_context, member.reviewed = True, bool(hooks.after)
        if rules.per:
            context = await self._store.runs.context(await self._store.runs.get(self._run_id))
            share = digest(msgspec.json.decode(context or b"{}").get(rules.per))
            member.limits = tuple(replace(limit, name=f"{name}:{share}") for limit in member.limits)
        if rules.has_key:  # A stand-in, until `read_keys`.
            member.limits = (key_limit(name), *member.limits)
        self._rules[name] = replace(rules, member=member)
        return self._rules[name]

    async def _load_result(self, name: str) -> Any:
        if name not in self._results:
            self._results[name] = msgspec.json.decode(
                await references.output(self._store, self._run_id, name)
            )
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
