"""Running a program until it is blocked, in pydantic-monty's interpreter. All of this blocks.

A stage depends only on the stage before, the outcomes and `now`, so a program can be rebuilt.
"""

import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import pydantic_monty as monty
from pydantic_core import from_json, to_json

from celeriac.programs.signatures import EARLIER
from celeriac.store.spec import Library
from celeriac.turn.plan import MAX_CALLS
from celeriac_workers.loops import PerProcess
from celeriac_workers.tools.call import ToolError

VERSION = monty.__version__
MAX_STATE_BYTES = 8_000_000
_LIMITS: monty.ResourceLimits = {
    "max_turn_duration_secs": 5,
    "max_feed_duration_secs": 60,
    "max_memory": 256_000_000,
    "max_suspensions": 10 * MAX_CALLS,
}
_MAX_PRINTED = 1_000_000
# So that a busy machine does not use up a program's time.
_CLOCK: Literal["cpu", "wall"] = "cpu" if sys.platform == "linux" else "wall"
_pool = PerProcess(
    lambda: monty.Monty(max_processes=8, request_timeout=120, execution_clock=_CLOCK).__enter__()
)

Outcomes = Mapping[int, tuple[bool, bytes]]
"""By the interpreter's id for a call: whether it failed, and its error or its JSON."""


class Unloadable(Exception):
    """The state is not one that this interpreter can go on from."""


@dataclass(frozen=True)
class Program:
    code: str
    library: Library
    seed: str
    earlier: Callable[[str], Any]
    """Raises `ToolError`."""


@dataclass
class Stop:
    """Where a stage ended: blocked on `calls`, with an `error`, or else with its `value`."""

    printed: str = ""
    calls: dict[int, tuple[str, Any]] = field(default_factory=dict)
    line: int = 0
    state: bytes = b""
    error: str | None = None
    value: Any = None


def advance(program: Program, state: bytes | None, outcomes: Outcomes, now: int, check: bool = False) -> Stop:
    """With no `state`, from the start. `now` is in milliseconds, and stands still during the stage."""
    stop, printed = Stop(), monty.CollectString(_MAX_PRINTED)
    policy: monty.OSPolicy = {
        "datetime": datetime.fromtimestamp(now / 1000, UTC),
        "sleep": "call_host",
        "random_start": {"seed": program.seed},
    }
    stubs = program.library.stubs if check else None
    try:
        with _pool.get().checkout(
            limits=_LIMITS,
            os_policy=policy,
            type_check=check,
            type_check_stubs=stubs,
            type_check_format="concise",
        ) as session:
            if state is None:
                at = session.feed_start(program.code, print_callback=printed)
            else:
                at = _load(session, state, printed).resume(
                    {call: _result(*one) for call, one in outcomes.items()}
                )
            _run(program, at, stop)
    except (monty.MontySyntaxError, monty.MontyRuntimeError, monty.MontyTypingError) as error:
        stop.error = error.display()
    except (monty.MontyError, ToolError) as error:
        if isinstance(error, monty.MontyCrashedError) and not error.timed_out:
            raise  # Something killed the interpreter. The stage has had no effect, so it is taken again.
        stop.error = str(error)
    stop.printed = printed.output
    return stop


def _load(session: monty.MontySession, state: bytes, printed: monty.CollectString) -> monty.FutureSnapshot:
    try:
        at = session.load_snapshot(zlib.decompress(state), print_callback=printed)
    except Exception as error:
        raise Unloadable from error
    if not isinstance(at, monty.FutureSnapshot):
        raise Unloadable
    return at


def _result(failed: bool, output: bytes) -> monty.ExternalSettledResult:
    return {"exception": RuntimeError(output.decode())} if failed else {"return_value": from_json(output)}


def _run(program: Program, at: monty.SyncSnapshot, stop: Stop) -> None:
    at_hand: dict[int, monty.ExternalSettledResult] = {}
    while not isinstance(at, monty.MontyComplete):
        if isinstance(at, monty.FunctionSnapshot):
            at = _call(program, at, stop, at_hand)
        elif isinstance(at, monty.NameLookupSnapshot):
            is_ours = at.variable_name in program.library.functions or at.variable_name == EARLIER
            at = at.resume(value=_function(at.variable_name)) if is_ours else at.resume()
        elif at_hand:
            at, at_hand = at.resume(at_hand), {}
        elif stop.calls:
            stop.line = program.code.encode().count(b"\n", 0, at.position.start) + 1
            stop.state = zlib.compress(at.dump(), 1)
            if len(stop.state) > MAX_STATE_BYTES:
                limit = f"{MAX_STATE_BYTES // 10**6} MB, compressed"
                raise ToolError(
                    f"Line {stop.line}: the program holds over {limit}. Keep less while it waits."
                )
            return
        else:
            raise ToolError("The program waits for nothing that could ever end.")
    if stop.calls:
        names = ", ".join(sorted({name for name, _ in stop.calls.values()}))
        raise ToolError(
            f"The program ended without awaiting {len(stop.calls)} calls of {names}, which did not run."
        )
    stop.value = _plain(at.output)


def _call(
    program: Program, at: monty.FunctionSnapshot, stop: Stop, at_hand: dict[int, monty.ExternalSettledResult]
) -> monty.SyncSnapshot:
    name, functions = at.function_name, program.library.functions
    if name == "asyncio.sleep" and not at.args[0]:
        at_hand[at.call_id] = {"return_value": None}
    elif name == "asyncio.sleep" and "sleep" in functions.values():
        stop.calls[at.call_id] = ("sleep", {"seconds": at.args[0]})
    elif name in ("asyncio.sleep", "time.sleep"):
        return at.resume(
            {"exception": RuntimeError("Only an agent with a sleep tool can wait, by awaiting it.")}
        )
    elif at.is_os_function:
        return at.resume_not_handled()
    elif name == EARLIER:
        try:
            at_hand[at.call_id] = {
                "return_value": program.earlier(str([*at.args, *at.kwargs.values(), ""][0]))
            }
        except ToolError as error:
            at_hand[at.call_id] = {"exception": RuntimeError(str(error))}
    elif name not in functions:
        return at.resume({"exception": NameError(f"name {name!r} is not defined")})
    elif at.args:
        return at.resume({"exception": TypeError(f"{name}() takes keyword arguments only")})
    else:
        stop.calls[at.call_id] = (functions[name], _plain(at.kwargs))
    if len(stop.calls) > MAX_CALLS:
        raise ToolError(f"Over {MAX_CALLS:,} calls at once, of which none ran. Await them in parts.")
    return at.resume({"future": ...})


def _function(name: str) -> Callable[..., None]:
    """For a program that passes a tool around. Only the name crosses into the interpreter."""

    def function() -> None: ...

    function.__name__ = function.__qualname__ = name
    return function


def _plain(value: Any) -> Any:
    try:
        return from_json(to_json(value, inf_nan_mode="strings", fallback=lambda other: other.attributes))
    except Exception as error:
        raise ToolError(f"Only plain data can leave a program ({error}).") from None
