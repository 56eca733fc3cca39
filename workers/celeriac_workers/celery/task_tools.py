"""An existing Celery task as a tool. It sees the hooks, the signals and the request of a stock worker.

Celery's own tracer cannot run it, since that would log its results and its errors.
"""

import contextlib
import inspect
import time
from datetime import datetime
from typing import Any

import celery
from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded
from pydantic_core import from_json, to_json

from celeriac_workers.celery.canvas import GRACE
from celeriac_workers.compat import celery_names
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.verdicts import Again
from celeriac_workers.errors import CeleriacError
from celeriac_workers.guests import interrupts, slots
from celeriac_workers.telemetry import log_failure
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.options import check_options
from celeriac_workers.tools.schema import FunctionParameters
from celeriac_workers.tools.tool import Arguments, Rules, Tool, defaults_for

_OF_OUR_REQUEST = ("id", "hostname", "root_id", "parent_id", "group", "group_index", "delivery_info")


def is_task(candidate: object) -> bool:
    return isinstance(candidate, celery.Task)


class TaskTool(Tool):
    def __init__(self, task: Any, attached_app: Any, given: dict[str, Any]) -> None:
        # A @shared_task is a proxy that follows the current app, so pin the one that will run it.
        self._task = task = (
            attached_app.tasks if attached_app and task.name in attached_app.tasks else task.app.tasks
        ).get(task.name, task)
        function = celery_names.function_of(task)
        defaults = defaults_for(function, given) | ({} if given.get("type") else {"name": task.__name__})
        defaults |= {
            "timeout": task.time_limit,
            "rate": task.rate_limit or None,
            "queue": getattr(task, "queue", None),
        }
        if attached_app:
            route = attached_app.amqp.router.route(
                celery_names.execution_options(task), task.name, task_type=task
            )
            defaults["queue"] = route["queue"].name
        options = check_options(defaults | given)
        super().__init__(
            function, options, FunctionParameters(function, options.name, bool(options.type), of_task=True)
        )
        _keep_messages_in(task)

    def rules(self) -> Rules:
        rules = super().rules()
        rules.member.soft_timeout = self._task.soft_time_limit
        return rules

    def _time_limit(self) -> contextlib.AbstractContextManager[None]:
        """Celery's own pools enforce it where they can. Ours has threads, which cannot be killed."""
        soft, hard = self._task.soft_time_limit, self._task.time_limit and (self.options.timeout or 0)
        if (soft or hard) and slots.lender.get():
            return interrupts.after(soft or hard + GRACE, SoftTimeLimitExceeded)
        return contextlib.nullcontext()

    def invoke(self, claim: Claim[Any], arguments: Arguments) -> Any:
        task, ours, retries = self._task, celery.current_task.request, []  # type: ignore[var-annotated]
        task.push_request(
            {key: ours.get(key) for key in _OF_OUR_REQUEST},
            task=task.name,
            args=[],
            kwargs=arguments,
            retries=claim.grant.failures,
            called_directly=False,
            timelimit=[task.time_limit, task.soft_time_limit],
            retries_of_tool=retries,
        )
        try:
            with celery_names.as_current_task(task), self._time_limit():
                value = _trace(task, ours.id, arguments)
        except Reject as rejected:
            if rejected.requeue:
                return Again(1, "the task asked to be requeued", counts=False)
            raise
        except Ignore:
            raise ToolError("The task ran, and ended with no result.") from None
        except Retry as retry:
            if not retries:
                raise ToolError("The task asked for a retry, and did not send one.") from retry
        finally:
            task.pop_request()
        return self._as_timer(retries[-1], arguments, claim.grant.input) if retries else value

    def _as_timer(self, retry: Any, arguments: Arguments, given: bytes) -> Again:
        eta = retry.options.get("eta")
        delay = (
            eta.timestamp() - time.time()
            if isinstance(eta, datetime)
            else retry.options.get("countdown") or 0
        )
        new_input = None
        if retry.args or retry.kwargs != arguments:
            changed = inspect.signature(self.function).bind(*retry.args, **retry.kwargs).arguments
            # Those that it passes on stay as Claude gave them, since a secret would come out masked.
            kept = {
                k: v for k, v in from_json(given).items() if k in changed and changed[k] is arguments.get(k)
            }
            new_input = to_json({k: v for k, v in changed.items() if k in self.parameters.names} | kept)
        return Again(max(delay, 0), "retrying", new_input=new_input)


class _KeptRetry(celery.Signature):
    def apply_async(self, *_: Any, **__: Any) -> None:
        self.type.request.retries_of_tool.append(self)


def _keep_messages_in(task: Any) -> None:
    """A retry's or a replacement's own message would escape our claim. Other callers see no change."""
    make_retry, replace = task.signature_from_request, task.replace

    def runs_as_tool() -> bool:
        return task.request.get("retries_of_tool") is not None

    def signature_from_request(*args: Any, **options: Any) -> Any:
        made = make_retry(*args, **options)
        return _KeptRetry(task, made.args, made.kwargs, made.options, type=task) if runs_as_tool() else made

    def refuse_replace(signature: Any) -> Any:
        if runs_as_tool():
            raise CeleriacError(
                f"The task {task.name} cannot replace itself while it is a tool, so its replacement did "
                "not run. "
                "Make a tool of that one, or send it and use context.defer()."
            )
        return replace(signature)

    task.signature_from_request, task.replace = signature_from_request, refuse_replace


def _trace(task: Any, task_id: str, kwargs: Arguments) -> Any:
    def hook(name: str, *given: Any) -> None:
        try:
            getattr(task, name)(*given)
        except Reject:
            raise
        except Exception as error:
            log_failure(f"{task.name}.{name}", error)

    about = {"sender": task, "task_id": task_id, "args": [], "kwargs": kwargs}
    signals.task_prerun.send(task=task, **about)
    state, value, began = None, None, time.monotonic()
    try:
        task.before_start(task_id, [], kwargs)
        state, value = states.SUCCESS, task(**kwargs)
        hook("on_success", value, task_id, [], kwargs)
        signals.task_success.send(sender=task, result=value, runtime=time.monotonic() - began)
        return value
    except (Ignore, Reject) as error:
        state = states.IGNORED if isinstance(error, Ignore) else states.REJECTED
        value = error
        raise
    except Retry as retry:
        state, value, info = states.RETRY, retry, ExceptionInfo()
        hook("on_retry", retry.exc, task_id, [], kwargs, info)
        signals.task_retry.send(sender=task, request=task.request, reason=retry, einfo=info)
        raise
    except Exception as error:
        state, value, info = states.FAILURE, error, ExceptionInfo()
        hook("on_failure", error, task_id, [], kwargs, info)
        signals.task_failure.send(exception=error, traceback=error.__traceback__, einfo=info, **about)
        raise
    finally:
        if state in (states.SUCCESS, states.FAILURE):
            hook("after_return", state, value, task_id, [], kwargs, None)
        signals.task_postrun.send(task=task, retval=value, state=state, **about)
