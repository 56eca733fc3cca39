"""What a worker asks of an app: which jobs it has code for, and that code."""

import asyncio
import contextlib
import importlib
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from celeriac import as_task
from celeriac.builtins import notify
from celeriac.claude.client import has_credentials
from celeriac.economy import batch_job
from celeriac.errors import NotFound
from celeriac.history import settings as history
from celeriac.programs.stage import take_stage
from celeriac.registry import Registry
from celeriac.store import batches
from celeriac.store.script import SCRIPT
from celeriac.store.turns import TurnClaim, TurnGrant
from celeriac.turn.setup import Setup, withdrawn
from celeriac.turn.turn import take_turn
from celeriac_workers.celery.handlers import Handler, Handlers, Place
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Kind, Member
from celeriac_workers.engine.verdicts import Failed, Lost, Returned, Verdict
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools import call
from celeriac_workers.tools.options import Queue
from celeriac_workers.tools.tool import Tool

if TYPE_CHECKING:
    from celeriac.history.store import HistoryStore


class JobCode:
    def __init__(self, registry: Registry, retention: float | None) -> None:
        self._registry, self._retention = registry, retention

    def handlers(self) -> Handlers:
        return Handlers(
            script=SCRIPT,
            grant_types={Kind.TURN: TurnGrant, Kind.BATCH: batches.BatchGrant},
            names=self._job_names,
            find=self._find_handler,
            queues=self._queues,
            job_of_task=as_task.job_of,
            describe=self._describe_worker,
            wait_until_usable=self._wait_until_usable,
            agents_queues=self._registry.agents_queues,
            close=self._close_resources,
            upkeep=self._upkeep,
        )

    def _job_names(self) -> list[tuple[Kind, str]]:
        registry = self._registry
        calls = [(Kind.CALL, name) for name in list(registry.toolbox.tools)]
        turns = [(Kind.TURN, name) for name in list(registry.agents)]
        starts = [(Kind.START, name + as_task.SUFFIX) for _, name in turns]
        starts += [(Kind.NOTICE, history.JOB)] * bool(registry.history)
        return [*calls, *turns, *starts, (Kind.NOTICE, notify.NAME), (Kind.BATCH, batches.JOB)]

    def _find_handler(self, kind: Kind, name: str) -> Handler | None:
        registry = self._registry
        if kind is Kind.TURN:
            setup = registry.setup_of(name)
            return Handler(partial(self._take_turn, setup), Place.ENGINE_LOOP) if setup else None
        if name == batches.JOB:
            needs = (registry.claude.get(), registry.store().patient, registry.prices, registry.setup_of)
            return Handler(partial(batch_job.attend, *needs), Place.ENGINE_LOOP)
        if name == history.JOB:
            return Handler(self._move, Place.THREAD) if registry.history else None
        if name == notify.NAME:
            celery = registry.attached_celery or registry.binding().celery
            return Handler(partial(notify.notify, celery, registry.sends_notices), Place.THREAD)
        if name.endswith(as_task.SUFFIX):
            return (
                Handler(registry.starter.serve, Place.THREAD)
                if name.removesuffix(as_task.SUFFIX) in registry.agents
                else None
            )
        tool = registry.toolbox.find(name)
        if tool is None:
            return None
        if not tool.is_async:
            return Handler(partial(self._call, tool), Place.THREAD)
        place = Place.ENGINE_LOOP if tool.options.queue is Queue.TURNS else Place.GUEST_LOOP
        return Handler(partial(self._call_async, tool), place)

    def _move(self, claim: Claim[Any]) -> Verdict:
        from celeriac.history.mover import move

        registry = self._registry
        assert registry.history
        return move(cast("HistoryStore", registry.store().patient), registry.history, claim)

    def _upkeep(self) -> dict[str, Any]:
        """For `hooks.sweep`."""
        registry = self._registry
        upkeep: dict[str, Any] = {"retention": self._retention} if self._retention else {}
        if registry.history:
            mover = Member(
                name=history.JOB, kind=Kind.NOTICE, index=0, queue=registry.binding().turn_queue, safe=True
            )
            upkeep["history"] = {"after": registry.history.after, "member": mover}
        return upkeep

    def _take_turn(self, setup: Setup, claim: TurnClaim) -> Awaitable[Verdict]:
        registry = self._registry
        if claim.grant.config.program:
            return take_stage(setup, registry.store().patient, claim)
        return take_turn(setup, registry.claude.get(), registry.store().patient, claim)

    def _queues(self) -> set[str]:
        """Those that its jobs go to."""
        registry = self._registry
        binding = registry.binding()
        named = {registry.queue_for(tool.rules()) for tool in registry.toolbox.tools.values()}
        return (
            named
            | binding.turn_queues
            | {binding.queue(source.queue or "") for source in registry.toolbox.sources}
        )

    async def _wait_until_usable(self) -> None:
        await self._registry.store().patient.wait_until_usable()

    def _describe_worker(self, queues: list[str]) -> dict[str, Any]:
        registry = self._registry
        about: dict[str, Any] = {"tools": list(registry.toolbox.tools), "agents": list(registry.agents)}
        if any(agent.queue in queues for agent in registry.agents.values()):
            importlib.import_module("anthropic")  # Now, so that the first turn does not stall the loop.
            about["has_key"] = has_credentials(registry.client)
        return about

    def _close_resources(self) -> None:
        for resource in reversed(self._registry.resources.values()):
            resource.close()

    def _refusal(self, tool: Tool, claim: Claim[Any]) -> Verdict | None:
        """A call may have waited for days, and a deploy taken its tool from the agent meanwhile."""
        agent = self._registry.agents.get(claim.grant.agent)
        if agent and not claim.grant.own_tools and not agent.definition.setup.allows(tool.name):
            return Failed(withdrawn(tool.name), "Withdrawn", "invalid")
        return None

    def _call(self, tool: Tool, claim: Claim[Any]) -> Verdict:
        if claim.grant.in_review:
            return self._review(tool, claim)
        return self._refusal(tool, claim) or call.run(
            tool, self._report_progress, self._registry.call_hooks, claim
        )

    async def _call_async(self, tool: Tool, claim: Claim[Any]) -> Verdict:
        if claim.grant.in_review:
            return await asyncio.to_thread(self._review, tool, claim)
        return self._refusal(tool, claim) or await call.run_async(
            tool, self._report_progress, self._registry.call_hooks, claim
        )

    def _review(self, tool: Tool, claim: Claim[Any]) -> Verdict:
        async def load() -> Returned | Failed | None:
            calls = self._registry.store().patient.calls
            with contextlib.suppress(NotFound):
                if job := await calls.job(claim.job):
                    output, media = await calls.value(job, "out"), await calls.value(job, "media")
                    result = Failed(output.decode(), "ToolError") if job.fails else Returned(output, media)
                    # A cancel meanwhile would have put its own text in the result's place.
                    return result if (job := await calls.job(claim.job)) and job.in_review else None
            return None

        result = engine_loop.wait(load())
        return call.review(tool, self._registry.call_hooks, claim, result) if result else Lost()

    def _report_progress(self, claim: Claim[Any], message: str) -> None:
        self._registry.store().turns.report_progress(claim, message)
