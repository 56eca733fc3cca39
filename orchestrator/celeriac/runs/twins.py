"""A method and its async twin, from one definition."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from celeriac_workers.loops import engine_loop

P = ParamSpec("P")
T = TypeVar("T")
Work = Coroutine[Any, Any, T]


def twins(
    define: Callable[P, Work[T]], reads_files: bool = False
) -> tuple[Callable[P, T], Callable[P, Work[T]]]:
    """`define` checks its arguments where it is called, and gives the work for the engine loop."""

    @functools.wraps(define, assigned=("__doc__", "__module__"))
    def plain(*args: P.args, **named: P.kwargs) -> T:
        return engine_loop.wait(define(*args, **named))

    @functools.wraps(define, assigned=("__doc__", "__module__"))
    async def awaited(*args: P.args, **named: P.kwargs) -> T:
        work = await asyncio.to_thread(define, *args, **named) if reads_files else define(*args, **named)
        return await engine_loop.wait_async(work)

    return plain, awaited
