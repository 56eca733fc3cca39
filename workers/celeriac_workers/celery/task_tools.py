"""An existing Celery task as a tool. The task itself is not changed."""

import inspect
import time
from datetime import datetime
from typing import Any

import celery
from billiard.einfo import ExceptionInfo
from celery.exceptions import Retry
from pydantic_core import to_json

from celeriac_workers.celery import compat
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.verdicts import Again
from celeriac_workers.tools.options import check_options
from celeriac_workers.tools.schema import FunctionParameters, describe
from celeriac_workers.tools.tool import Arguments, Rules, Tool


def is_task(candidate: object) -> bool:
    return isinstance(candidate, celery.Task)


class TaskTool(Tool):
    def __init__(self, task: Any, attached_app: Any, given: dict[str, Any]) -> None:
        # A @shared_task is a proxy that follows the current app, so pin the one that will run it.
        self._task = task = attached_app.tasks.get(task.name, task) if attached_app else task
        function = compat.function_of(task)
        defaults = {"name": task.__name__, "description": describe(function), "timeout": task.time_limit}
        defaults["queue"] = getattr(task, "queue", None)
        if attached_app:
            route = attached_app.amqp.router.route(compat.execution_options(task), task.name, task_type=task)
            defaults["queue"] = route["queue"].name
        options = check_options(defaults | given)
        super().__init__(function, options, FunctionParameters(function, options.name))

    def rules(self) -> Rules:
        rules = super().rules()
        rules.member.soft_timeout = self._task.soft_time_limit
        return rules

    def invoke(self, claim: Claim[Any], arguments: Arguments) -> Any:
        task, ours = self._task, celery.current_task.request
        kept = {key: ours.get(key) for key in ("id", "hostname", "group", "group_index", "delivery_info")}
        # As an eager request, `self.retry()` only raises. Its own message would escape our claim.
        retries = claim.grant.failures
        task.push_request(
            args=(), kwargs=arguments, retries=retries, is_eager=True, called_directly=False, **kept
        )
        try:
            with compat.as_current_task(task):
                return self._run(ours.id, arguments)
        finally:
            task.pop_request()

    def _run(self, task_id: str, arguments: Arguments) -> Any:
        task = self._task
        try:
            task.before_start(task_id, (), arguments)
            value = task(**arguments)
            task.on_success(value, task_id, (), arguments)
            return value
        except Retry as retry:
            task.on_retry(retry.exc, task_id, (), arguments, ExceptionInfo())
            return self._as_timer(retry, arguments)
        except Exception as error:
            task.on_failure(error, task_id, (), arguments, ExceptionInfo())
            raise

    def _as_timer(self, retry: Any, arguments: Arguments) -> Again:
        delay = retry.when.timestamp() - time.time() if isinstance(retry.when, datetime) else retry.when or 0
        new_input = None
        if retry.sig and (retry.sig.args or retry.sig.kwargs != arguments):
            changed = inspect.signature(self.function).bind(*retry.sig.args, **retry.sig.kwargs).arguments
            new_input = to_json({k: v for k, v in changed.items() if k not in self.parameters.context})
        return Again(max(delay, 0), "retrying", new_input=new_input)
