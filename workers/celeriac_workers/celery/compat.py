"""Every private name of Celery, kombu and billiard that this package uses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from billiard import common as billiard_state
from celery._state import _task_stack
from celery.app.trace import _install_stack_protection


def child_was_told_to_exit() -> bool:
    return bool(billiard_state._should_have_exited[0])


@contextlib.contextmanager
def as_current_task(task: Any) -> Iterator[None]:
    _install_stack_protection()  # As in a worker: calling the task keeps the request that was pushed.
    _task_stack.push(task)
    try:
        yield
    finally:
        _task_stack.pop()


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
