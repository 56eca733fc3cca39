"""From a function's signature and docstring to a JSON schema, and from JSON to its arguments."""

import contextlib
import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Protocol

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from celeriac_workers.errors import DefinitionError
from celeriac_workers.tools.context import Context

Schema = dict[str, Any]


class InvalidArguments(ValueError):
    """Says which arguments are wrong and why, and never quotes their values."""


class Parameters(Protocol):
    schema: Schema
    context: list[str]
    """The parameters that take a `Context`."""

    def validate(self, arguments: bytes) -> dict[str, Any]: ...


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionParameters:
    def __init__(self, function: Callable[..., Any], tool: str) -> None:
        self.context: list[str] = []
        described = {
            p.arg_name: p.description
            for p in docstring_parser.parse(unwrap_partial(function)[0].__doc__ or "").params
        }
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for name, hint, default in _parameters(function, tool):
            if hint is Context or Context in typing.get_args(hint):
                self.context.append(name)
                continue
            # Neutral field names, since a parameter may well be called `json`, `schema` or `_id`.
            field = f"field{len(fields)}"
            about = {"description": described[name]} if described.get(name) else {}
            self._names[field] = name
            fields[field] = (Annotated[hint, pydantic.Field(alias=name, **about)], default)  # type: ignore[call-overload]
        try:
            self._model, self.schema = _build(tool, fields)
        except pydantic.PydanticUserError as error:
            if error.code == "typed-dict-version":
                raise DefinitionError(
                    f"Tool '{tool}': before Python 3.12, import TypedDict from typing_extensions."
                ) from None
            culprit = next(self._names[f] for f in fields if not _is_supported(fields[f]))
            raise DefinitionError(
                f"Tool '{tool}': Claude cannot send a value for the type of parameter '{culprit}'. Use "
                "JSON types, dates, enums, dataclasses or pydantic models; pass anything else by `Context`."
            ) from error

    def validate(self, arguments: bytes) -> dict[str, Any]:
        try:
            try:
                model = self._model.model_validate_json(arguments)
            except pydantic.ValidationError:
                model = self._model.model_validate_json(json.dumps(decode_containers(self.schema, arguments)))
        except pydantic.ValidationError as error:
            raise InvalidArguments(explain(error)) from None
        return {self._names[field]: value for field, value in model.__dict__.items()}


def unwrap_partial(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function itself, and the keywords that are bound to it."""
    return (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})


def _parameters(function: Any, tool: str) -> Iterator[tuple[str, Any, Any]]:
    inner, bound = unwrap_partial(function)  # What a partial has bound stays bound, and hidden from Claude.
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    # Only their hints: the return type may well be imported for type checkers alone.
    hinted = types.SimpleNamespace(
        __annotations__={p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    )
    inner = inspect.unwrap(inner)
    scope = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner) or typing)
    try:
        hints = typing.get_type_hints(hinted, scope, include_extras=True)
    except NameError as error:
        raise DefinitionError(
            f"Tool '{tool}': a type hint cannot be resolved ({error}). Define or import it at module level."
        ) from error
    if parameters and parameters[0].name in ("self", "cls"):
        raise DefinitionError(f"Tool '{tool}' is a method with no object. Use app.tool(instance.{tool}).")
    for p in parameters:
        if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise DefinitionError(
                f"Tool '{tool}': Claude passes arguments by name, so it cannot fill '{p}'. "
                "Give the function named parameters, or take a list or a dict."
            )
        yield p.name, hints.get(p.name, Any), ... if p.default is p.empty else p.default


def _build(name: str, fields: dict[str, Any]) -> tuple[type[pydantic.BaseModel], Schema]:
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    model = pydantic.create_model(name, __config__=config, **fields)
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    del schema["title"]
    for parameter in schema["properties"].values():
        if isinstance(default := parameter.get("default"), float) and default - default != 0:
            del parameter["default"]  # JSON has no infinity or NaN.
    return model, schema


def _is_supported(field: Any) -> bool:
    try:
        _build("probe", {"field": field})
    except pydantic.PydanticUserError:
        return False
    return True


def explain(error: pydantic.ValidationError) -> str:
    problems = [
        f"{'.'.join(map(str, problem['loc'])) or 'the value'}: {problem['msg']}"
        for problem in error.errors(include_input=False, include_url=False)
    ]
    more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
    return "; ".join(problems[:10]) + more


def _alternatives(root: Schema, node: Any) -> Iterator[Schema]:
    """The schemas that a value may match, with references and unions opened."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            pending += [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())]
            pending.append(root.get("$defs", {}).get(str(node.get("$ref")).rpartition("/")[2]))
            yield node


def decode_containers(schema: Schema, arguments: bytes) -> dict[str, Any]:
    """Models sometimes send a list or an object as a JSON string. Decode it where no string is wanted."""
    given: dict[str, Any] = json.loads(arguments)
    for name in given.keys() & schema["properties"]:
        kinds = [node.get("type") for node in _alternatives(schema, schema["properties"][name])]
        if isinstance(given[name], str) and "string" not in kinds and ("array" in kinds or "object" in kinds):
            with contextlib.suppress(ValueError, RecursionError):
                given[name] = json.loads(given[name])
    return given


def showable(schema: Schema) -> list[str]:
    """The parameters whose values may appear in task events: those that can be no secret."""

    def may_hide_one(node: Schema) -> bool:
        return bool(
            node.get("writeOnly")
            or node.get("format") == "password"
            or node.get("type") in ("object", "array")
        )

    properties = schema.get("properties", {}).items()
    return [name for name, node in properties if not any(map(may_hide_one, _alternatives(schema, node)))]


def describe(function: Callable[..., Any]) -> str:
    parsed = docstring_parser.parse(function.__doc__ or "")
    returns = (
        f"Returns: {parsed.returns.description}" if parsed.returns and parsed.returns.description else None
    )
    return "\n\n".join(filter(None, [parsed.short_description, parsed.long_description, returns]))
