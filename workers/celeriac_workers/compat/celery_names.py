"""Of Celery and billiard. Each is looked up when it is used, so that `check.py` can speak first."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import celery
from billiard import common as billiard_state
from celery.app import trace


class CeleryWithOwnBroker(celery.Celery):
    """Its broker comes from `broker_settings`, and not from its settings or the environment."""

    def broker_settings(self) -> tuple[str, dict[str, Any] | None, dict[str, Any]]:
        """The URL, the TLS options and the transport's."""
        raise NotImplementedError

    def _connection(self, url: str, *args: Any, **options: Any) -> Any:
        url, tls, transport = self.broker_settings()
        options["transport_options"] = transport | (options.get("transport_options") or {})
        return super()._connection(url, *args, **(options | {"ssl": tls}))


def child_was_told_to_exit() -> bool:
    return bool(billiard_state._should_have_exited[0])


@contextlib.contextmanager
def as_current_task(task: Any) -> Iterator[None]:
    trace._install_stack_protection()  # As in a worker: calling the task keeps the request that was pushed.
    celery._state._task_stack.push(task)
    try:
        yield
    finally:
        celery._state._task_stack.pop()


def function_of(task: Any) -> Any:
    return getattr(task, "_orig_run", task.run)  # `autoretry_for` wraps `run`.


def execution_options(task: Any) -> dict[str, Any]:
    return dict(task._get_exec_options())


def on_revoke(callback: Callable[[set[str]], None]) -> None:
    """Celery tells no backend of a revoked task until a worker receives it, and threads never do."""
    from celery.worker import control

    stock = control._revoke

    def revoke(state: Any, task_ids: set[str], *args: Any, **kwargs: Any) -> Any:
        callback(task_ids)
        return stock(state, task_ids, *args, **kwargs)

    control._revoke = revoke
