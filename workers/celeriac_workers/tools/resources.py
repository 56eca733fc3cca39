"""Pools and clients that tools get by type. Each is opened once in a process, on first use."""

import contextlib
import contextvars
import inspect
import threading
import typing
from collections.abc import Callable, Mapping
from typing import Any

from celeriac_workers.errors import DefinitionError
from celeriac_workers.guests import loops as guest_loops
from celeriac_workers.loops import PerProcess
from celeriac_workers.telemetry import log_failure

in_scope: contextvars.ContextVar[Mapping[Any, "Resource"]] = contextvars.ContextVar("resources")
"""Those of the app whose tool is being defined."""


class _Opened:
    def __init__(self) -> None:
        self.lock, self.stack = threading.Lock(), contextlib.ExitStack()
        self.values: list[Any] = []


class Resource:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.name, self._function = getattr(function, "__name__", "resource"), function
        inner = inspect.unwrap(function)
        try:
            kind = typing.get_type_hints(inner).get("return")
        except NameError:
            kind = None
        self._yields = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        self.type = next(iter(typing.get_args(kind)), None) if self._yields else kind
        is_plain = getattr(typing.get_origin(self.type) or self.type, "__module__", "") in (
            "builtins",
            "typing",
        )
        if (
            self.type is None
            or is_plain
            or any(p.default is p.empty for p in inspect.signature(function).parameters.values())
        ):
            raise DefinitionError(
                f"The resource '{self.name}' must take no argument, and name a class of its own as what it "
                "returns or yields: `-> Pool` or `-> Iterator[Pool]`."
            )
        self._opened = PerProcess(_Opened)

    @property
    def is_open(self) -> bool:
        return bool(self._opened.get().values)

    def get(self) -> Any:
        """The first time, from a thread. An async one opens on the loop of async tools."""
        opened = self._opened.get()
        if not opened.values:
            with opened.lock:
                opened.values = opened.values or [self._open(opened.stack)]
        return opened.values[0]

    def close(self) -> None:
        if opened := self._opened.peek():
            self._opened.reset()
            try:
                opened.stack.close()
            except Exception as error:
                log_failure(f"Closing the resource '{self.name}'", error)

    def _open(self, stack: contextlib.ExitStack) -> Any:
        function: Any = self._function
        if inspect.isasyncgenfunction(function):
            function = contextlib.asynccontextmanager(function)
        elif inspect.isgeneratorfunction(function):
            function = contextlib.contextmanager(function)
        made = function()
        if not self._yields:
            return guest_loops.wait(self.name, lambda: made) if inspect.iscoroutine(made) else made
        if not hasattr(made, "__aenter__"):
            return stack.enter_context(made)
        value = guest_loops.wait(self.name, made.__aenter__)
        stack.callback(guest_loops.wait, self.name, lambda: made.__aexit__(None, None, None))
        return value
