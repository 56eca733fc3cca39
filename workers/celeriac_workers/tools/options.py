"""The options of `@app.tool`. docs/architecture.md says how to add one."""

import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, Literal, TypedDict

import pydantic

from celeriac_workers.errors import DefinitionError
from celeriac_workers.tools.schema import explain


class Queue(enum.Enum):
    TURNS = enum.auto()
    """The queue that turns go to, whatever it is called."""


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    queue: str | None
    timeout: float | timedelta | None
    retries: int
    read_only: bool
    idempotent: bool
    approval: bool | Callable[..., object]
    on_lost: Literal["report", "ask"]
    concurrency: int | None
    rate: float | str | None
    per: str | None
    key: str | Callable[..., object] | None
    strict: bool
    defer_loading: bool
    input_examples: Sequence[Mapping[str, Any]]
    allowed_callers: Sequence[str]
    type: str


_Positive = Annotated[float, pydantic.Field(gt=0, le=1e9)]
_Caller = Annotated[str, pydantic.Field(pattern=r"^(direct|code_execution_\d{8})$")]
_PERIODS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_PERIODS |= {"d": 86400, "day": 86400}


class Options(pydantic.BaseModel, extra="forbid", frozen=True, defer_build=True):
    """`ToolOptions`, checked, with the defaults filled in."""

    name: str
    description: str = ""
    queue: Annotated[str, pydantic.Field(min_length=1)] | pydantic.InstanceOf[Queue] | None = None
    timeout: _Positive | None = None
    retries: pydantic.NonNegativeInt = 0
    read_only: bool = False
    idempotent: bool = False
    approval: pydantic.StrictBool | Callable[..., object] = False
    on_lost: Literal["report", "ask"] = "report"
    concurrency: pydantic.PositiveInt | None = None
    rate: tuple[int, int] | None = None
    """Starts, per so many milliseconds."""
    per: str | None = None
    key: str | Callable[..., object] | None = None
    strict: bool = False
    defer_loading: bool = False
    input_examples: list[dict[str, Any]] = []
    allowed_callers: Annotated[list[_Caller], pydantic.Field(min_length=1)] | None = None
    type: str | None = None

    @pydantic.field_validator("timeout", mode="before")
    @classmethod
    def _in_seconds(cls, value: Any) -> Any:
        return value.total_seconds() if isinstance(value, timedelta) else value

    @pydantic.field_validator("rate", mode="before")
    @classmethod
    def _read_rate(cls, value: Any) -> tuple[int, int] | None:
        if value is None:
            return None
        found = re.fullmatch(r"(\d*\.?\d+)(?:/(?!ms)([a-z]+?)s?)?", str(value).lower().replace(" ", ""))
        if not found or (found[2] or "s") not in _PERIODS or not float(found[1]):
            raise ValueError("write calls per second as a number, or as '10/s', '100/m', '1000/h' or '5/d'")
        count = float(found[1])
        whole = max(math.floor(count), 1)
        return whole, math.ceil(_PERIODS[found[2] or "s"] * 1000 * whole / count)


def client_side_name(kind: object) -> str | None:
    """What Claude calls one of Anthropic's tools whose code is ours to bring."""
    family, _, version = str(kind).rpartition("_")
    if family == "text_editor":
        return "str_replace_editor" if version < "20250429" else "str_replace_based_edit_tool"
    return family if family in ("bash", "memory", "computer") and version.isdecimal() else None


def check_name(kind: str, name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise DefinitionError(
            f"{name!r} cannot name {kind}. Give it a name of 1 to 64 ASCII letters, digits, '_' or '-'."
        )
    return name


def check_options(given: dict[str, Any]) -> Options:
    name = check_name("a tool", given.get("name"))
    if (kind := given.get("type")) and name != client_side_name(kind):
        wanted = client_side_name(kind)
        problem = (
            f"Claude knows it as '{wanted}'. Remove name="
            if wanted
            else "Use a bash, text_editor, memory or computer type"
        )
        raise DefinitionError(f"Tool '{name}' cannot have type={kind!r}. {problem}.")
    if kind and given.get("description"):
        raise DefinitionError(
            f"Tool '{name}': Claude knows a tool of type={kind!r} already. Remove description=."
        )
    try:
        options = Options(**given)
    except pydantic.ValidationError as error:
        known = ", ".join(Options.model_fields)
        raise DefinitionError(f"Tool '{name}': {explain(error)}. The options are {known}.") from None
    if options.per and not (options.concurrency or options.rate):
        raise DefinitionError(f"Tool '{name}': per= splits a limit. Give it concurrency= or rate= too.")
    return options
