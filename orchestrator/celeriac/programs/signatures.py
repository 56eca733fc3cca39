"""An agent's tools as Python functions: what Claude is told, and what its programs are checked against."""

import builtins
import contextlib
import inspect
import json
import keyword
import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import pydantic

from celeriac.builtins.delegate import SubAgent
from celeriac.programs.tool import NAME
from celeriac.store.spec import Library
from celeriac_workers.tools.tool import Tool

EARLIER = "earlier"
# The interpreter has these, and its type checker does not know them.
_UNDECLARED = "map filter format getattr hasattr setattr issubclass ImportError UnicodeDecodeError".split()
_IMPORTS = "from typing import Any, TypedDict\n" + "".join(f"{name}: Any\n" for name in _UNDECLARED)
_EARLIER = (
    f"async def {EARLIER}(ref: str) -> Any: ...  # An earlier turn's whole result: r2-0, or a tool name"
)
_PLAIN = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_RESERVED = {*dir(builtins), "Any", "TypedDict", "asyncio", "json", "math", "time", EARLIER}
_DEEPEST = 6


def library(tools: Sequence[Tool]) -> tuple[Library, str]:
    """And the part that Claude is shown. It finds deferred tools by search."""
    tools = [tool.stands_for or tool for tool in tools]
    usable = [tool for tool in tools if tool.name not in (NAME, "read_result") and tool.rules().direct]
    functions: dict[str, str] = {}
    writer, lines, shown = _Types(), [_EARLIER], [_EARLIER]
    # Those whose names are Python's already come first, and keep them.
    for tool in sorted(usable, key=lambda tool: (not tool.name.isidentifier(), tool.options.defer_loading)):
        functions[name := _free_name(tool.name, functions)] = tool.name
        returns, before = _return_schema(tool), len(writer.classes)
        result = writer.of(returns, returns.get("$defs", {}), 0)
        line = f"async def {name}({_parameters(tool.parameters.schema)}) -> {result}: ..."
        new = [*list(writer.classes.values())[before:], line + f"  # {tool.name}" * (name != tool.name)]
        lines += new
        shown += new * (not tool.options.defer_loading)
    return Library(functions, _IMPORTS + "\n".join(lines)), "\n".join(shown).replace(": ...", "")


def _free_name(wanted: str, taken: Collection[str]) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", wanted)
    while name in taken or name in _RESERVED or keyword.iskeyword(name):
        name += "_"
    return name


def _parameters(schema: dict[str, Any]) -> str:
    """Loosely typed, so that a program may pass what it has built. The tool validates as ever."""
    properties, required = schema.get("properties", {}), schema.get("required", ())
    named = [
        f"{name}: {_loose(part)}{'' if name in required else ' = ...'}"
        for name, part in properties.items()
        if name.isidentifier() and not keyword.iskeyword(name)
    ]
    is_open = len(named) < len(properties) or schema.get("additionalProperties") or "properties" not in schema
    return ", ".join(["*"] * bool(named) + named + ["**others: Any"] * bool(is_open))


def _loose(schema: Any) -> str:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return _PLAIN.get(kind, "Any") if isinstance(kind, str) else "Any"


def _return_schema(tool: Tool) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # A table, a file or a type of its own can be anything.
        if isinstance(tool, SubAgent):
            output = tool.agent.definition.setup.output
            return dict(output.schema) if output else {"type": "string"}
        hint = inspect.signature(tool.function, eval_str=True).return_annotation
        if hint is not inspect.Signature.empty:
            schema = partial(pydantic.TypeAdapter(hint).json_schema, mode="serialization")
            return schema() if schema() == schema(by_alias=False) else {}  # Aliases may or may not be used.
    return {}


class _Types:
    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def of(self, schema: Any, definitions: dict[str, Any], depth: int) -> str:
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return "Any"
        if "$ref" in schema:
            return self.of(definitions.get(schema["$ref"].rpartition("/")[2]), definitions, depth + 1)
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            kinds = dict.fromkeys(self.of(choice, definitions, depth) for choice in choices)
            return "Any" if "Any" in kinds else " | ".join(kinds)
        if schema.get("type") == "array":
            return f"list[{self.of(schema.get('items'), definitions, depth)}]"
        if schema.get("type") != "object":
            return _loose(schema)
        if not schema.get("properties") or schema.get("additionalProperties"):
            return f"dict[str, {self.of(schema.get('additionalProperties'), definitions, depth)}]"
        fields = ", ".join(
            f"{json.dumps(name)}: {self.of(part, definitions, depth)}"
            for name, part in schema["properties"].items()
        )
        if fields not in self._names:
            name = self._names[fields] = _free_name(schema.get("title", "Record"), self.classes)
            self.classes[name] = f'{name} = TypedDict("{name}", {{{fields}}})'
        return self._names[fields]
