"""Log records that name their run and call, and OpenTelemetry spans where the program uses it."""

import asyncio
import contextlib
import contextvars
import logging
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

current_job: contextvars.ContextVar[tuple[str, str]] = contextvars.ContextVar("job", default=("-", "-"))


class LogIds(logging.Filter):
    """Add to a handler to give every record `run_id` and `call_id`; they are "-" outside a job."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.run_id, record.call_id = current_job.get()
        return True


log = logging.getLogger("celeriac")
log.addFilter(LogIds())


_last_logged: dict[str, float] = {}


def log_once(message: str) -> None:
    """An error that may come back many times a second, at most once a minute."""
    now = time.monotonic()
    if len(_last_logged) > 1000:
        _last_logged.clear()
    if message not in _last_logged or now - _last_logged[message] > 60:
        _last_logged[message] = now
        log.error("%s", message)


def log_if_failed(future: "asyncio.Future[Any]") -> None:
    if not future.cancelled() and future.exception():
        log_once(str(future.exception()))


def log_failure(subject: str, error: BaseException) -> None:
    """With the error's type and stack, for Sentry and the like. Its message and the lines of source are left
    out, since they may quote a prompt, a result or a password."""
    kind = type(error)
    stand_in = type(kind.__name__, (Exception,), {"__module__": kind.__module__})("(withheld)")
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if log.isEnabledFor(logging.ERROR):
        raised = (type(stand_in), stand_in.with_traceback(error.__traceback__), error.__traceback__)
        record = log.makeRecord(
            log.name, logging.ERROR, __file__, 0, "%s raised %s", (subject, kind.__name__), raised
        )
        record.exc_text = "\n".join(
            f'  File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in frames
        )
        log.handle(record)


class Span:
    """What callers need of a span. With none behind it, it does nothing."""

    def __init__(self, span: Any = None) -> None:
        self._span = span

    def set(self, attributes: Mapping[str, Any]) -> None:
        if self._span:
            self._span.set_attributes(attributes)

    def fail(self, kind: str) -> None:
        if self._span:
            self._span.set_attribute("error.type", kind)
            self._span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)

    def carrier(self) -> dict[str, str] | None:
        """The headers that let another process continue this trace."""
        if not self._span:
            return None
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier)
        return carrier or None


_NO_SPAN = contextlib.nullcontext(Span())


def span(
    operation: str, subject: str, attributes: Mapping[str, Any], parent: Mapping[str, str] | None = None
) -> contextlib.AbstractContextManager[Span]:
    """A span by the GenAI conventions. It never holds prompts, arguments, results or error text."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    # Another thread may be half way through importing it.
    if not hasattr(trace, "get_tracer_provider") or isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider
    ):
        return _NO_SPAN
    return _recording(operation, subject, attributes, parent)


@contextlib.contextmanager
def _recording(
    operation: str, subject: str, attributes: Mapping[str, Any], parent: Mapping[str, str] | None
) -> Iterator[Span]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    with trace.get_tracer("celeriac").start_as_current_span(
        f"{operation} {subject}",
        context=TraceContextTextMapPropagator().extract(parent) if parent else None,
        kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": operation, **attributes},
        record_exception=False,
        set_status_on_exception=False,
    ) as started:
        yield Span(started)
