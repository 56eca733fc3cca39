"""What `celeriac doctor` looks at. Each finding that is not well names its remedy."""

import asyncio
from collections.abc import Iterator
from typing import Literal, NamedTuple

from celeriac.app import Celeriac
from celeriac.errors import CeleriacError
from celeriac.store.fleet import Worker
from celeriac_workers.celery.lifecycle import unusable_settings
from celeriac_workers.engine.server import NEEDED, Server, about_refusal, replicas_to_await

_NEARLY_FULL = 0.8
_MOST_SHOWN, _LONG_LAG = 50, 300


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str


async def examine(app: Celeriac) -> list[Finding]:
    try:
        findings = list(_redis(await app.store.fleet.server(), str(app.binding.locate())))
        for command in await app.store.fleet.refused_commands():
            findings.append(Finding("problem" if command in NEEDED else "warning", about_refusal(command)))
        fleet, used = await asyncio.gather(app.store.fleet.workers(), app.store.fleet.queues())
    except CeleriacError as error:
        return [Finding("problem", str(error))]
    if problem := unusable_settings(app.celery.conf):
        findings.append(Finding("problem", problem))
    return [*findings, *await _history(app), *_queues(app, fleet, used), *_key(fleet)]


async def _history(app: Celeriac) -> list[Finding]:
    if not app.registry.history:
        return []
    database, lag = app.registry.history.database.get(), await app.store.copies.lag()
    behind = f"{lag.runs:,} ended runs wait to be copied" + f", the oldest for {lag.seconds:,.0f} s" * bool(
        lag.runs
    )
    try:
        await asyncio.to_thread(database.ping)
    except CeleriacError as error:
        return [Finding("problem", f"{error} {behind}.")]
    if lag.seconds > _LONG_LAG:
        return [
            Finding("warning", f"{behind}. Unless that falls, see the log of the workers that take turns.")
        ]
    return [Finding("ok", f"The history at {database.address} answers, and {behind}.")]


async def audit(app: Celeriac, mend: bool) -> list[Finding]:
    try:
        report = await app.store.audit.run(mend)
    except CeleriacError as error:
        return [Finding("problem", str(error))]
    findings = [Finding("ok", f"Mended: {text}.") for text in report.mended[:_MOST_SHOWN]]
    findings += [Finding("problem", f"{text[0].upper()}{text[1:]}.") for text in report.left[:_MOST_SHOWN]]
    if not report.left:
        return [
            *findings,
            Finding("ok", f"All that is derived from the {report.runs:,} stored runs agrees with them."),
        ]
    remedy = "Cancel and prune the runs concerned." if mend else "Run `celeriac doctor --deep --mend`."
    return [*findings, Finding("problem", f"The audit found {len(report.left):,} differences. {remedy}")]


def _redis(server: Server, address: str) -> Iterator[Finding]:
    info = server.info
    yield Finding("ok", f"Redis {info.get('redis_version', '')} answers at {address}.")
    warning = server.warning()
    if warning:
        yield Finding("warning", warning)
    elif server.durable:
        yield Finding("ok", "It writes every change to disk.")
    if replicas := replicas_to_await(info):
        yield Finding(
            "ok", f"Starts, messages, decisions and unsafe calls wait for its replicas: {replicas}."
        )
    if {"maxmemory_policy", "used_memory", "maxmemory"} <= info.keys():
        yield Finding("ok", f"Its eviction policy, {info['maxmemory_policy']}, deletes no runs.")
        used, most = int(info["used_memory"]), int(info["maxmemory"])
        memory = f"It uses {used / 1e6:.0f} MB" + (
            f" of {most / 1e6:.0f} MB." if most else ", with no limit."
        )
        if most and used > most * _NEARLY_FULL:
            yield Finding(
                "problem" if used >= most else "warning",
                f"{memory} Run `celeriac prune`, set `history=`, or raise `maxmemory`.",
            )
        else:
            yield Finding("ok", memory)


def _queues(app: Celeriac, fleet: list[Worker], used: list[str]) -> Iterator[Finding]:
    """Without -A, only the queues that runs have used are known."""
    registry = app.registry
    needs: dict[str, list[str]] = {queue: [] for queue in used}
    if registry.agents:
        needs = {}
        for agent in registry.agents.values():
            needs.setdefault(agent.queue, []).append(agent.name)
        for tool in registry.toolbox.tools.values():
            needs.setdefault(registry.queue_for(tool.rules()), []).append(tool.name)
    if not (fleet or needs):
        yield Finding("problem", "No worker is running. Start one: celeriac worker -A module:app")
    for queue, names in needs.items():
        name, serving = (
            app.store.fleet.queue_name(queue),
            [worker for worker in fleet if queue in worker.queues],
        )
        if serving:
            yield Finding(
                "ok", f"Queue {name} is served by {', '.join(worker.worker for worker in serving)}."
            )
        else:
            yield Finding(
                "problem", f"Queue {name} has no worker. Start one: celeriac worker -A module:app -Q {name}"
            )
        for worker in serving:
            if lacks := sorted(set(names) - {*worker.tools, *worker.agents}):
                yield Finding(
                    "problem",
                    (
                        f"{worker.worker} serves {name} but lacks {', '.join(lacks)}. "
                        "Restart it on the current code."
                    ),
                )


def _key(fleet: list[Worker]) -> Iterator[Finding]:
    for worker in fleet:
        if worker.has_key:
            yield Finding("ok", f"{worker.worker} takes turns, and has credentials for the API.")
        elif worker.has_key is False:
            yield Finding(
                "problem", f"{worker.worker} takes turns, but has no key. Set ANTHROPIC_API_KEY there."
            )
