"""From a reply's tool calls to the members of one round.

Native calls, batches, nested batches and `each` all take this one path. Every leaf becomes a
member, even one that is malformed: that one just has its error from the start. The tree is kept,
to give the results back in the shape that Claude asked in.
"""

import contextlib
import difflib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from celeriac.claude.reply import is_from_code
from celeriac_workers.engine.schema import Member
from celeriac_workers.text import STRICT_JSON, dump, repair, shorten
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.tool import Rules

BATCH_TOOL = "batch_tool"
MAX_CALLS = 10_000
MAX_NESTING = 8
MAX_INPUT_BYTES = 64 * 1024 * 1024
_MOST_NAMED = 40
_EXAMPLE = '{"name": "tool", "arguments": {...}}'


class Branch(msgspec.Struct, array_like=True):
    name: str
    items: list["int | Branch"]
    values: list[Any] | None = None
    """For `each`: the value that labels each item."""


Item = int | Branch
"""A member's index, or a list of further items."""


class Use(msgspec.Struct, array_like=True):
    """A `tool_use`, and what answers it."""

    id: str
    item: Item
    from_code: bool = False


Plan = list[Use]


class TooLarge(Exception):
    pass


class Planner:
    def __init__(
        self,
        tools: Mapping[str, Rules],
        member_for: Callable[[str, dict[str, Any], bytes], Awaitable[Member]],
        load_result: Callable[[str], Awaitable[Any]],
    ) -> None:
        self.members: list[Member] = []
        self.inputs: list[bytes] = []
        self._tools, self._member_for, self._load_result = tools, member_for, load_result
        self._bytes = 0
        self._alike: dict[str, str] = {}

    async def add_tool_use(self, block: dict[str, Any]) -> Use:
        return Use(block.get("id", ""), await self._add_use(block), is_from_code(block))

    async def _add_use(self, block: dict[str, Any]) -> Item:
        before, size = len(self.members), self._bytes
        try:
            invocation = {"name": block.get("name"), "arguments": block["input"]}
            return await self.add_invocation(invocation, 0, is_from_code(block))
        except TooLarge:
            del self.members[before:], self.inputs[before:]
            self._bytes = size
            limit = f"at most {MAX_CALLS:,} calls and {MAX_INPUT_BYTES >> 20} MB of arguments"
            return self._fail(
                block.get("name"),
                f"Nothing of this call ran: one turn takes {limit}. Split it over several turns.",
            )

    async def add_invocation(self, invocation: Any, depth: int, from_code: bool = False) -> Item:
        self._check_size()
        invocation = _decoded(invocation)
        name = invocation.get("name") if isinstance(invocation, dict) else None
        try:
            if not isinstance(name, str):
                raise ToolError(f"Malformed invocation: write it as {_EXAMPLE}.")
            if unknown := invocation.keys() - {"name", "arguments", "each"}:
                raise ToolError(
                    f"Malformed invocation: unknown key {min(unknown)!r}. Write it as {_EXAMPLE}."
                )
            arguments = _arguments(invocation.get("arguments"))
            if name == BATCH_TOOL and invocation.get("each") is None:
                return await self._add_batch(arguments, depth + 1)
            self._check_offered(name, from_code)
            if invocation.get("each") is not None:
                return await self._add_each(name, arguments, _decoded(invocation["each"]))
            return await self._add_call(name, arguments)
        except ToolError as error:
            return self._fail(name, str(error), invocation)

    def _check_offered(self, name: str, from_code: bool) -> None:
        if (rules := self._tools.get(name)) is None:
            if len(self._tools) <= _MOST_NAMED:
                raise ToolError(f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}.")
            alike = self._alike.get(name := shorten(name, 64))
            if alike is None:  # Looking is slow, and a batch can hold thousands of such names.
                close = difflib.get_close_matches(name, self._tools) if len(self._alike) < 5 else []
                alike = self._alike[name] = f" Did you mean {' or '.join(close)}?" * bool(close)
            raise ToolError(f"There is no tool {name!r}.{alike}")
        if from_code and not rules.from_code:
            raise ToolError(f"The tool {name} cannot be called from code. Call it directly.")
        if not (from_code or rules.direct):
            raise ToolError(f"The tool {name} can be called only from the code execution tool.")

    async def _add_batch(self, arguments: dict[str, Any], depth: int) -> Branch:
        invocations = _decoded(arguments.get("invocations"))
        if depth > MAX_NESTING:
            raise ToolError(
                f"Batches nest at most {MAX_NESTING} levels deep. Put these calls in one flat list."
            )
        if not isinstance(invocations, list) or not invocations:
            raise ToolError(f'{BATCH_TOOL} needs "invocations": a non-empty list of {_EXAMPLE}.')
        self._check_size(len(invocations))
        return Branch(BATCH_TOOL, [await self.add_invocation(item, depth) for item in invocations])

    async def _add_each(self, name: str, shared: dict[str, Any], each: Any) -> Branch:
        match each:
            case {"argument": str(argument), "values": values} if len(each) == 2:
                values = _decoded(values)
            case {"argument": str(argument), "from": str(source)} if each.keys() <= {
                "argument",
                "from",
                "pointer",
            }:
                values = _follow(await self._load_result(source), each.get("pointer") or "")
            case _:
                raise ToolError(
                    '"each" takes "argument", and either "values" or "from" with an optional "pointer".'
                )
        if not isinstance(values, list):
            raise ToolError(f'"each" needs a list, and found {_outline(values)}. Give a "pointer" to a list.')
        self._check_size(len(values))
        items: list[Item] = [await self._add_call(name, shared | {argument: value}) for value in values]
        return Branch(name, items, [_label(value) for value in values])

    async def _add_call(self, name: str, arguments: dict[str, Any]) -> int:
        encoded = dump(arguments)
        self._bytes += len(encoded)
        self._check_size()
        return self._add(await self._member_for(name, arguments, encoded), encoded)

    def _fail(self, name: Any, error: str, given: Any = None) -> int:
        label = repair(shorten(name, 100)) if isinstance(name, str) else ""
        return self._add(Member(name=label, invalid=repair(error)), dump(given))

    def _add(self, member: Member, encoded: bytes) -> int:
        member.index = len(self.members)
        self.members.append(member)
        self.inputs.append(encoded)
        return len(self.members) - 1

    def _check_size(self, coming: int = 1) -> None:
        if len(self.members) + coming > MAX_CALLS or self._bytes > MAX_INPUT_BYTES:
            raise TooLarge


def _decoded(value: Any) -> Any:
    """Where a list or an object is wanted, models sometimes send its JSON as a string."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return STRICT_JSON.decode(value)
    return value


def _arguments(given: Any) -> dict[str, Any]:
    arguments = {} if given is None or given == "" else _decoded(given)
    if not isinstance(arguments, dict):
        found = "a string that is not valid JSON" if isinstance(arguments, str) else _outline(arguments)
        raise ToolError(f'"arguments" must be a JSON object, and is {found}.')
    return arguments


def _follow(value: Any, pointer: Any) -> Any:
    """A JSON pointer, by RFC 6901."""
    if not isinstance(pointer, str) or pointer[:1] not in ("", "/"):
        raise ToolError('"pointer" must be a JSON pointer, such as "/files".')
    for step in pointer.split("/")[1:]:
        step, value = step.replace("~1", "/").replace("~0", "~"), _decoded(value)
        try:
            value = value[int(step) if isinstance(value, list) and step.isdecimal() else step]
        except (LookupError, TypeError, ValueError):
            raise ToolError(f"The pointer {pointer!r} finds no {step!r} in {_outline(value)}.") from None
    return _decoded(value)


def _outline(value: Any) -> str:
    if isinstance(value, dict):
        return shorten(f"an object with the keys {list(value)}", 500)
    return f"a list of {len(value)}" if isinstance(value, list) else "a single value"


def _label(value: Any) -> Any:
    encoded = dump(value)
    return (
        value if len(encoded) <= 500 else shorten(value if isinstance(value, str) else encoded.decode(), 200)
    )


def dump_plan(plan: Plan) -> bytes:
    return dump(msgspec.to_builtins(plan))


read_plan = msgspec.json.Decoder(Plan).decode
