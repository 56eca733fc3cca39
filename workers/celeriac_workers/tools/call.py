"""Running one call: validate, check for approval, invoke, and turn what happens into a verdict."""

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

from celeriac_workers import telemetry
from celeriac_workers.engine import jobs
from celeriac_workers.engine.jobs import Claim, Verdict
from celeriac_workers.loops import tool_loop
from celeriac_workers.text import repair, shorten
from celeriac_workers.tools import results
from celeriac_workers.tools.context import Context, Deferred, Reporter
from celeriac_workers.tools.schema import InvalidArguments
from celeriac_workers.tools.tool import Arguments, Tool

_MAX_ERROR = 100_000


class ToolError(Exception):
    """Raise it to give Claude this text as the call's error, as it is and with no retry."""


def run(tool: Tool, report: Reporter, claim: Claim) -> Verdict:
    with _Call(tool, claim) as call:
        if (arguments := call.prepare(report)) is not None:
            value = tool.invoke(claim, arguments)
            # A sync wrapper around a coroutine function has not run the tool yet.
            call.finish(tool_loop.wait(value) if inspect.iscoroutine(value) else value)
    return call.verdict


async def run_async(tool: Tool, report: Reporter, claim: Claim) -> Verdict:
    with _Call(tool, claim) as call:
        if (arguments := call.prepare(report)) is not None:
            with cancelled_on_stop(claim):
                value = await tool.invoke(claim, arguments)
            call.finish(value)
    return call.verdict


@contextlib.contextmanager
def cancelled_on_stop(claim: Claim) -> Iterator[None]:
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
    def __init__(self, tool: Tool, claim: Claim) -> None:
        self._tool, self._claim = tool, claim
        self.verdict = jobs.LOST

    def __enter__(self) -> "_Call":
        attributes = {
            "gen_ai.tool.name": self._tool.name,
            "gen_ai.tool.call.id": self._claim.job,
            "gen_ai.conversation.id": self._claim.scope,
        }
        self._tracing = telemetry.span(
            "execute_tool", self._tool.name, attributes, self._claim.grant.get("trace")
        )
        self._span = self._tracing.__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # The pool's own ways of stopping code (a signal, gevent's timeout) are not the tool's errors.
        is_the_tools = isinstance(error, Exception | asyncio.CancelledError | SystemExit | KeyboardInterrupt)
        if error and is_the_tools:
            self.verdict = verdict_for(error)
        if self.verdict.is_failure:
            self._span.fail(self.verdict.label)
        self._tracing.__exit__(None, None, None)
        return is_the_tools

    def prepare(self, report: Reporter) -> Arguments | None:
        """The arguments to invoke the tool with, or None if the verdict is already in."""
        tool, claim = self._tool, self._claim
        try:
            arguments = tool.parameters.validate(claim.input)
        except InvalidArguments as error:
            self.verdict = jobs.failed(invalid(tool, error), label="InvalidArguments", failure="invalid")
            return None
        if not claim.grant.get("cleared") and tool.needs_approval(arguments):
            self.verdict = jobs.wait("approval")
        elif claim.grant.get("gated"):
            self.verdict = jobs.CLEARED
        elif not claim.stopped:
            return arguments | {name: Context(claim, report) for name in tool.parameters.context}
        return None

    def finish(self, value: Any) -> None:
        if inspect.isgenerator(value):  # Its body runs only now, so what it raises is the tool's error.
            value = _reporting_errors(value)
        if isinstance(value, Verdict):
            self.verdict = value
        elif isinstance(value, Deferred):
            late = f"TimeoutError: no outcome arrived within {value.timeout} s. It may still take effect."
            timer = {"delay": value.timeout, "fallback": {"failure": "timeout", "output": late}}
            self.verdict = jobs.wait("deferred", **({} if value.timeout is None else timer))
        else:
            try:
                self.verdict = jobs.returned(*results.encode(value))
            except _GeneratorFailed as failed:
                self.verdict = verdict_for(failed.args[0])
            except Exception as error:
                text = f"The tool did run, but its result cannot be sent: {_message(error)}."
                self.verdict = jobs.failed(text, label="UnusableResult", trace=_trace(error))


class _GeneratorFailed(Exception):
    pass


def _reporting_errors(items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except Exception as error:
        raise _GeneratorFailed(error) from None


def invalid(tool: Tool, error: InvalidArguments) -> str:
    return repair(
        f"Invalid arguments for {tool.name}: {error}. The tool did not run; correct them and call again."
    )


def verdict_for(error: BaseException) -> Verdict:
    kind, message = repair(type(error).__name__), _message(error)
    if isinstance(error, ToolError):
        return jobs.failed(message.strip() or "The tool failed.", label=kind, trace=_trace(error))
    return jobs.failed(f"{kind}: {message}" if message else kind, label=kind, trace=_trace(error), retry=True)


def _message(error: BaseException) -> str:
    try:
        return repair(shorten(str(error), _MAX_ERROR))
    except Exception:
        return "(its message cannot be printed)"


def _trace(error: BaseException) -> str:
    return repair(shorten("".join(traceback.format_exception(error)), _MAX_ERROR))
