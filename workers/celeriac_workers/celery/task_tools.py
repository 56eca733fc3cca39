"""An existing Celery task as a tool. The task itself is not changed."""

import inspect
import time
from datetime import datetime
from typing import Any

import celery
from billiard.einfo import ExceptionInfo
from celery._state import _task_stack
from celery.app.trace import _install_stack_protection
from celery.exceptions import Retry
from pydantic_core import to_json

from celeriac_workers.engine import jobs
from celeriac_workers.engine.jobs import Claim
from celeriac_workers.tools.options import check_options
from celeriac_workers.tools.schema import FunctionParameters, describe
from celeriac_workers.tools.tool import Arguments, Tool


def is_task(candidate: object) -> bool:
    return isinstance(candidate, celery.Task)


class TaskTool(Tool):
    def __init__(self, task: Any, attached_app: Any, given: dict[str, Any]) -> None:
        # A @shared_task is a proxy that follows the current app, so pin the one that will run it.
        self._task = task = attached_app.tasks.get(task.name, task) if attached_app else task
        function = getattr(task, "_orig_run", task.run)  # `autoretry_for` wraps `run`.
        defaults = {"name": task.__name__, "description": describe(function), "timeout": task.time_limit}
        defaults["queue"] = getattr(task, "queue", None)
        if attached_app:
            route = attached_app.amqp.router.route(dict(task._get_exec_options()), task.name, task_type=task)
            defaults["queue"] = route["queue"].name
        options = check_options(defaults | given)
        super().__init__(function, options, FunctionParameters(function, options.name))

    def rules(self) -> jobs.Member:
        rules = super().rules()
        rules.soft_timeout = self._task.soft_time_limit
        return rules

    def invoke(self, claim: Claim, arguments: Arguments) -> Any:
        task, ours = self._task, celery.current_task.request
        kept = {key: ours.get(key) for key in ("id", "hostname", "group", "group_index", "delivery_info")}
        # As an eager request, `self.retry()` only raises. Its own message would escape our claim.
        retries = claim.grant.get("failures", 0)
        task.push_request(
            args=(), kwargs=arguments, retries=retries, is_eager=True, called_directly=False, **kept
        )
        _install_stack_protection()  # As in a worker: calling the task keeps the request just pushed.
        _task_stack.push(task)
        try:
            task.before_start(ours.id, (), arguments)
            value = task(**arguments)
            task.on_success(value, ours.id, (), arguments)
            return value
        except Retry as retry:
            task.on_retry(retry.exc, ours.id, (), arguments, ExceptionInfo())
            return self._as_timer(retry, arguments)
        except Exception as error:
            task.on_failure(error, ours.id, (), arguments, ExceptionInfo())
            raise
        finally:
            _task_stack.pop()
            task.pop_request()

    def _as_timer(self, retry: Any, arguments: Arguments) -> jobs.Verdict:
        delay = retry.when.timestamp() - time.time() if isinstance(retry.when, datetime) else retry.when or 0
        new_input = None
        if retry.sig and (retry.sig.args or retry.sig.kwargs != arguments):
            changed = inspect.signature(self.function).bind(*retry.sig.args, **retry.sig.kwargs).arguments
            new_input = to_json({k: v for k, v in changed.items() if k not in self.parameters.context})
        return jobs.again(max(delay, 0), "retrying", new_input=new_input)
