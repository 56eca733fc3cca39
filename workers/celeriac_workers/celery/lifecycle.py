"""Hooks into a Celery worker of any pool: checks at start, the heartbeat and rescuer, and revokes."""

import re
import weakref
from typing import TYPE_CHECKING, Any

from celery import signals

from celeriac_workers.engine.jobs import job_of
from celeriac_workers.engine.server import Server
from celeriac_workers.errors import CeleriacError, ConfigError
from celeriac_workers.loops import engine_loop
from celeriac_workers.telemetry import log

if TYPE_CHECKING:
    from celeriac_workers.celery.binding import Binding

_CALL_ID = re.compile(r"[0-9a-f]{16}-\d+")
_bindings: "weakref.WeakSet[Binding]" = weakref.WeakSet()
_serving: list["Binding"] = []


def watch(binding: "Binding") -> None:
    _bindings.add(binding)


def serving() -> list["Binding"]:
    return _serving


def unusable_settings(conf: Any) -> str | None:
    if conf.task_always_eager:
        return "task_always_eager is on, but runs need a worker. Turn it off; in tests use `app.local()`."
    if not {"json", "application/json"} & set(conf.accept_content):
        return "accept_content lacks 'json', which Celeriac's messages are written in. Add it."
    if conf.task_protocol != 2:
        return "task_protocol is 1, which cannot carry Celeriac's messages. Set it to 2."
    return None


async def check_redis(binding: "Binding") -> Server:
    await binding.connections.client.call("depth", {"queue": binding.connections.client.prefix})
    assert binding.connections.client.server
    return binding.connections.client.server


def _on_setup(instance: Any, **_: Any) -> None:
    """Runs once logging is set up, and before any child is forked."""
    for binding in [s for s in _bindings if s.celery is instance.app]:
        try:
            if problem := unusable_settings(binding.celery.conf):
                raise ConfigError(problem)
            if warning := engine_loop.wait(check_redis(binding)).warning():
                log.warning("%s", warning)
        except CeleriacError as error:
            raise SystemExit(f"Celeriac cannot start: {error}") from None  # Celery only logs an Exception.
        queues = list(binding.celery.amqp.queues.consume_from)
        binding.worker_name = instance.hostname
        binding.about = {"queues": queues, **binding.handlers.describe(queues)}
        _serving.append(binding)
    if _serving:
        _pass_revokes_on()


def _join(**_: Any) -> None:
    for binding in _serving:
        engine_loop.soon(binding.join)


def _leave(**_: Any) -> None:
    for binding in _serving:
        binding.disconnect()


async def _cancel(binding: "Binding", job: str) -> None:
    await binding.connections.client.call(
        "cancel_job", {"job": job, "cause": "The call was revoked."}, patient=True
    )


def _pass_revokes_on() -> None:
    """Celery tells no backend of a revoked task until a worker receives it, and threads never do."""
    from celery.worker import control

    stock = control._revoke

    def revoke(state: Any, task_ids: set[str], terminate: bool = False, *args: Any, **kwargs: Any) -> Any:
        for job in filter(_CALL_ID.fullmatch, map(job_of, task_ids)):
            for binding in _serving:
                engine_loop.submit(_cancel(binding, job))
        return stock(state, task_ids, terminate, *args, **kwargs)

    control._revoke = revoke


signals.celeryd_after_setup.connect(_on_setup)
signals.worker_ready.connect(_join)
signals.worker_process_init.connect(_join)
signals.worker_shutdown.connect(_leave)
