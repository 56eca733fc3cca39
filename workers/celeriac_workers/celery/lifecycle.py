"""Hooks into a Celery worker of any pool: checks at start, the heartbeat and rescuer, and revokes."""

import os
import re
import weakref
from collections.abc import Callable
from typing import Any

from celery import signals

from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.canvas import job_of
from celeriac_workers.compat import celery_names
from celeriac_workers.compat.check import moved_name
from celeriac_workers.engine.server import NEEDED, about_refusal
from celeriac_workers.errors import CeleriacError, ConfigError, RedisUnavailable
from celeriac_workers.guests import children
from celeriac_workers.loops import engine_loop
from celeriac_workers.telemetry import log

_CALL_ID = re.compile(r"[0-9a-f]{16}-\d+")
_bindings: "weakref.WeakSet[Binding]" = weakref.WeakSet()
_serving: list[Binding] = []
_main_process = os.getpid()
before_leaving: list[Callable[[], None]] = []


def watch(binding: Binding) -> None:
    """Serve its jobs if this process turns out to be a worker of its Celery app."""
    _bindings.add(binding)


def serving() -> list[Binding]:
    return _serving


def unusable_settings(conf: Any) -> str | None:
    if problem := moved_name():
        return problem
    if conf.task_always_eager:
        return "task_always_eager is on, but runs need a worker. Turn it off; in tests use `app.local()`."
    if not {"json", "application/json"} & set(conf.accept_content):
        return "accept_content lacks 'json', which Celeriac's messages are written in. Add it."
    if conf.task_protocol != 2:
        return "task_protocol is 1, which cannot carry Celeriac's messages. Set it to 2."
    return None


def is_cold_shutdown() -> bool:
    """What still runs is then handed back when the process leaves the fleet."""
    from celery.worker import state

    return state.should_terminate is not None and state.should_terminate is not False


def check_redis(binding: Binding) -> None:
    client = binding.connections.client
    if warning := engine_loop.wait(client.inspect()).warning():
        log.warning("%s", warning)
    for command in engine_loop.wait(client.refused_commands()):
        if command in NEEDED:
            raise ConfigError(about_refusal(command))
        log.warning("%s", about_refusal(command))


def _on_setup(instance: Any, **_: Any) -> None:
    """Runs once logging is set up, and before any child is forked."""
    global _main_process
    _main_process = os.getpid()
    for binding in [b for b in _bindings if b.celery is instance.app]:
        queues = list(binding.celery.amqp.queues.consume_from)
        if binding.attached and binding.handlers.queues().isdisjoint(queues):
            continue
        try:
            if problem := unusable_settings(binding.celery.conf):
                raise ConfigError(problem)
            check_redis(binding)
        except CeleriacError as error:
            if not (binding.attached and isinstance(error, RedisUnavailable)):
                raise SystemExit(
                    f"Celeriac cannot start: {error}"
                ) from None  # Celery only logs an Exception.
            log.warning("%s Other tasks are served meanwhile.", error)
        binding.prepare_worker(instance.hostname, queues)
        _serving.append(binding)
    if _serving:
        celery_names.on_revoke(_revoke)
        children.allow()


def _on_pool_process(**_: Any) -> None:
    for binding in _serving:
        binding.profile.is_child = os.getpid() != _main_process
        children.allow_in_pool_process()
    _join()


def _join(**_: Any) -> None:
    for binding in _serving:
        engine_loop.soon(binding.connections.join)


def _leave(**_: Any) -> None:
    while before_leaving:
        before_leaving.pop()()
    for binding in _serving:
        binding.disconnect()


def _close(**_: Any) -> None:
    for binding in _serving:
        binding.handlers.close()


def _revoke(task_ids: set[str]) -> None:
    async def revoke(binding: Binding, job: str) -> None:
        (await binding.connections.join()).revoke(job)

    for binding in _serving:
        for task_id in task_ids:
            job = job_of(task_id)
            engine_loop.submit(
                revoke(binding, job if _CALL_ID.fullmatch(job) else binding.handlers.job_of_task(task_id))
            )


signals.celeryd_after_setup.connect(_on_setup)
signals.worker_ready.connect(_join)
signals.worker_process_init.connect(_on_pool_process)
signals.worker_process_shutdown.connect(_close)
signals.worker_shutdown.connect(_leave)
