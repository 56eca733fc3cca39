"""Running one call: validate, check for approval, invoke, and turn what happens into a verdict."""

import asyncio
import contextlib
import functools
import inspect
import json
import traceback
from collections.abc import Coroutine, Iterator
from typing import Any

from celeriac_workers import telemetry
from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Fallback
from celeriac_workers.engine.verdicts import Cleared, Failed, Lost, Returned, Verdict, Wait
from celeriac_workers.guests import django
from celeriac_workers.guests import loops as guest_loops
from celeriac_workers.text import mask, repair, shorten
from celeriac_workers.tools import results
from celeriac_workers.tools.context import Context, Deferred, Reporter
from celeriac_workers.tools.hooks import CallHook, Hooks, run_all
from celeriac_workers.tools.options import Queue
from celeriac_workers.tools.progress import Progress
from celeriac_workers.tools.schema import InvalidArguments
from celeriac_workers.tools.tool import Arguments, Tool
from celeriac_workers.tools.values import is_a

_MAX_ERROR = 100_000
_NO_OUTCOME = Lost()


class ToolError(Exception):
    """Raise it to give Claude this text as the call's error, as it is and with no retry."""


class ReportedError(Exception):
    """A tool elsewhere reported an error. Its text reaches Claude as it is, and `retries` apply."""


def run(tool: Tool, report: Reporter, hooks: Hooks, claim: Claim[Any]) -> Verdict:
    with _Call(tool, hooks, claim) as call:
        if (arguments := call.prepare(report)) is not None:
            value = tool.invoke(claim, arguments)
            # A sync wrapper around a coroutine function has not run the tool yet.
            if inspect.iscoroutine(value):
                value = guest_loops.wait(tool.name, functools.partial(_until_stopped, claim, value))
            call.finish(value)
    return call.reviewed() if hooks.after else call.verdict


async def _until_stopped(claim: Claim[Any], work: Coroutine[Any, Any, Any]) -> Any:
    with cancelled_on_stop(claim):
        return await django.isolated(work)


async def run_async(tool: Tool, report: Reporter, hooks: Hooks, claim: Claim[Any]) -> Verdict:
    with _Call(tool, hooks, claim) as call:
        # A built-in tool runs on the engine loop, where a user's predicate must not.
        is_built_in = tool.options.queue is Queue.TURNS
        opens = not all(resource.is_open for resource in tool.parameters.resources.values())
        elsewhere = hooks.before or opens or (is_built_in and callable(tool.options.approval))
        arguments = await asyncio.to_thread(call.prepare, report) if elsewhere else call.prepare(report)
        if arguments is not None:
            with cancelled_on_stop(claim):
                value = await (
                    tool.invoke(claim, arguments)
                    if is_built_in
                    else django.isolated(tool.invoke(claim, arguments))
                )
            call.finish(value)
    return await asyncio.to_thread(call.reviewed) if hooks.after else call.verdict


def review(tool: Tool, hooks: Hooks, claim: Claim[Any], result: Returned | Failed) -> Verdict:
    """For a result that came from elsewhere. From a thread."""
    call = _Call(tool, hooks, claim)
    call.verdict, call.shown = (
        result,
        CallHook(tool.name, json.loads(claim.grant.input), Context(claim, None)),
    )
    return call.reviewed()


@contextlib.contextmanager
def cancelled_on_stop(claim: Claim[Any]) -> Iterator[None]:
    """Cancel the running task, once, if the claim is stopped while this block runs."""
    running = [asyncio.current_task()]
    loop = asyncio.get_running_loop()

    def cancel() -> None:
        if running and (task := running.pop()):
            task.cancel()

    claim.on_stop(lambda: loop.call_soon_threadsafe(cancel))
    try:
        yield
    finally:
        running.clear()


class _Call:
    def __init__(self, tool: Tool, hooks: Hooks, claim: Claim[Any]) -> None:
        self._tool, self._hooks, self._claim = tool, hooks, claim
        self.shown: CallHook | None = None
        self.verdict: Verdict = _NO_OUTCOME
        self._progress: Progress | None = None

    def __enter__(self) -> "_Call":
        attributes = {
            "gen_ai.tool.name": self._tool.name,
            "gen_ai.tool.call.id": self._claim.job,
            "gen_ai.conversation.id": self._claim.scope,
        }
        self._tracing = telemetry.span(
            "execute_tool", self._tool.name, attributes, self._claim.grant.trace_context
        )
        self._span = self._tracing.__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # The pool's own ways of stopping code (a signal, gevent's timeout) are not the tool's errors.
        is_the_tools = isinstance(error, Exception | asyncio.CancelledError | SystemExit | KeyboardInterrupt)
        if error and is_the_tools:
            self._fail(error)
        if self._progress:
            self._progress.finish()
        if type(self.verdict) is Failed:
            self._span.fail(self.verdict.label)
        self._tracing.__exit__(None, None, None)
        return is_the_tools

    def _fail(self, error: BaseException) -> None:
        self.verdict = verdict_for(error)
        if not (_is_for_claude(error) or self._claim.stopped):
            telemetry.log_failure(f"The tool '{self._tool.name}'", error)

    def prepare(self, report: Reporter) -> Arguments | None:
        """The arguments to invoke the tool with, or None if the verdict is already in."""
        tool, claim = self._tool, self._claim
        try:
            arguments = tool.parameters.validate(claim.grant.input)
        except InvalidArguments as error:
            has_changed = claim.grant.shape not in (None, tool.shape)
            self.verdict = Failed(invalid(tool, error, has_changed), "InvalidArguments", failure="invalid")
            return None
        if (
            not claim.grant.cleared
            and tool.options.approval
            and tool.needs_approval(arguments, Context(claim, None))
        ):
            self.verdict = Wait("approval")
        elif claim.grant.needs_approval:
            self.verdict = Cleared()
        elif not claim.stopped:
            if tool.parameters.context or self._hooks:
                self._progress = Progress(functools.partial(report, claim))
                context = Context(claim, self._progress)
                self.shown = shown = CallHook(tool.name, arguments, context)
                if self._hooks.before and (refusal := self._failure_of(self._hooks.before, "did not run")):
                    self.verdict = refusal
                    return None
                arguments = shown.arguments | dict.fromkeys(tool.parameters.context, context)
            for name, resource in tool.parameters.resources.items():
                arguments = arguments | {name: resource.get()}
            return arguments
        return None

    def reviewed(self) -> Verdict:
        """The verdict, as the hooks that follow a call leave it. They see its result as JSON, as Claude
        would."""
        verdict, shown = self.verdict, self.shown
        if shown is None or not isinstance(verdict, Returned | Failed):
            return verdict
        shown.output, shown.error = (
            (json.loads(verdict.output), None) if isinstance(verdict, Returned) else (None, verdict.text)
        )
        shown.attachments = _attachments(verdict)
        if failure := self._failure_of(self._hooks.after, "may have run, but its outcome is withheld"):
            return failure
        if shown.error is not None:
            if isinstance(verdict, Failed) and shown.error == verdict.text:
                return verdict
            # Without the traceback, which would keep what the hook has taken out.
            return Failed(
                repair(str(shown.error)), "ToolError", retry=isinstance(verdict, Failed) and verdict.retry
            )
        try:
            output, media = results.encode(shown.output)
            if isinstance(verdict, Returned) and json.loads(output) == json.loads(verdict.output):
                if shown.attachments == _attachments(verdict):
                    return verdict
                media = results.encode(shown.attachments)[1]
        except Exception as error:
            return Failed(
                f"The tool did run, but a hook's output cannot be sent: {_message(error)}.", "UnusableResult"
            )
        return Returned(output, media)

    def _failure_of(self, hooks: list[Any], effect: str) -> Failed | None:
        """A broken guard lets nothing through. What it raised may hold what it was to hide."""
        try:
            run_all(hooks, self.shown)
        except BaseException as error:
            if isinstance(error, ToolError):
                return verdict_for(error)
            telemetry.log_failure(f"A hook of the tool '{self._tool.name}'", error)
            kind = type(error).__name__
            return Failed(f"The tool {effect}: a hook raised {kind}.", kind, traceback=_traceback(error))
        return None

    def finish(self, value: Any) -> None:
        if inspect.isgenerator(value):  # Its body runs only now, so what it raises is the tool's error.
            value = _reporting_errors(value)
        if isinstance(value, Verdict):
            self.verdict = value
        elif isinstance(value, Deferred):
            late = f"TimeoutError: no outcome arrived within {value.timeout} s. It may still take effect."
            self.verdict = Wait(
                "deferred", value.timeout, None if value.timeout is None else Fallback(late, "timeout")
            )
        else:
            try:
                self.verdict = Returned(*results.encode(value))
            except _GeneratorFailed as failed:
                self._fail(failed.args[0])
            except Exception as error:
                text = f"The tool did run, but its result cannot be sent: {_message(error)}."
                self.verdict = Failed(text, "UnusableResult", traceback=_traceback(error))


def _attachments(verdict: Verdict) -> list[dict[str, Any]]:
    stored = verdict.media if isinstance(verdict, Returned) else None
    return [block for block, _ in json.loads(stored)] if stored else []


class _GeneratorFailed(Exception):
    pass


def _reporting_errors(items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except Exception as error:
        raise _GeneratorFailed(error) from None


def invalid(tool: Tool, error: InvalidArguments, has_changed: bool = False) -> str:
    return repair(
        f"Invalid arguments for {tool.name}: {error}. The tool did not run; correct them and call again."
        + (f" It has changed, and now takes {json.dumps(tool.parameters.schema)}" if has_changed else "")
    )


def _is_for_claude(error: BaseException) -> bool:
    return isinstance(error, ToolError | ReportedError) or is_a(error, "anthropic.lib.tools", "ToolError")


def verdict_for(error: BaseException) -> Failed:
    kind, message = repair(type(error).__name__), _message(error)
    if _is_for_claude(error):
        text, retry = message.strip() or "The tool failed.", isinstance(error, ReportedError)
        return Failed(text, kind, traceback=_traceback(error), retry=retry)
    return Failed(f"{kind}: {message}" if message else kind, kind, traceback=_traceback(error), retry=True)


def _message(error: BaseException) -> str:
    try:
        return repair(mask(shorten(str(error), _MAX_ERROR)))
    except Exception:
        return "(its message cannot be printed)"


def _traceback(error: BaseException) -> str:
    return repair(mask(shorten("".join(traceback.format_exception(error)), _MAX_ERROR)))
