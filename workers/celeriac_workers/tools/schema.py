"""From a function's signature and docstring to a JSON schema, and from JSON to its arguments."""

import contextlib
import functools
import inspect
import json
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Protocol

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from celeriac_workers.errors import DefinitionError
from celeriac_workers.tools import docstrings
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.resources import Resource, in_scope

Schema = dict[str, Any]
Extra = Literal["allow", "forbid"]


class InvalidArguments(ValueError):
    """Says which arguments are wrong and why, and never quotes their values."""


class Parameters(Protocol):
    schema: Schema
    context: list[str]
    """The parameters that take a `Context`."""
    resources: Mapping[str, Resource]
    names: list[str]
    """The others, as `validate` gives them."""

    def validate(self, arguments: bytes) -> dict[str, Any]: ...


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionParameters:
    def __init__(
        self, function: Callable[..., Any], tool: str, takes_any: bool = False, of_task: bool = False
    ) -> None:
        """`takes_any`: Claude knows the schema already, so the function may have `**arguments`.

        `of_task`: it is a Celery task's, which was written for messages and often cannot be changed.
        """
        self.context: list[str] = []
        self.resources: Mapping[str, Resource] = {}
        self.hints: list[Any] = []
        described = docstrings.parameters(unwrap_partial(function)[0])
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for name, hint, default in _parameters(function, tool, takes_any, of_task):
            if hint is Context or Context in typing.get_args(hint):
                self.context.append(name)
                continue
            if resource := next((one for one in in_scope.get({}).values() if one.type == hint), None):
                self.resources = {**self.resources, name: resource}
                continue
            self.hints.append(hint)
            # Neutral field names, since a parameter may well be called `json`, `schema` or `_id`.
            field = f"field{len(fields)}"
            self._names[field] = name
            fields[field] = _field(name, hint, default, described.get(name))
        self.names = list(self._names.values())
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        extra: Extra = "allow" if takes_any and inspect.Parameter.VAR_KEYWORD in kinds else "forbid"
        try:
            self._model, self.schema = _build(tool, fields, extra)
        except pydantic.PydanticUserError as error:
            if error.code == "typed-dict-version":
                raise DefinitionError(
                    f"Tool '{tool}': before Python 3.12, import TypedDict from typing_extensions."
                ) from None
            culprit = next(self._names[f] for f in fields if not _is_supported(fields[f]))
            raise DefinitionError(
                f"Tool '{tool}': Claude cannot send a value for the type of parameter '{culprit}'. Use "
                "JSON types, dates, enums, dataclasses or pydantic models; pass anything else by `Context`, "
                "or define it with @app.resource before the tool."
            ) from error

    def validate(self, arguments: bytes) -> dict[str, Any]:
        try:
            try:
                model = self._model.model_validate_json(arguments)
            except pydantic.ValidationError as error:
                refused = {str(problem["loc"][0]) for problem in error.errors() if problem["loc"]}
                model = self._model.model_validate_json(json.dumps(forgive(self.schema, arguments, refused)))
        except pydantic.ValidationError as error:
            raise InvalidArguments(explain(error)) from None
        return {self._names[field]: value for field, value in model.__dict__.items()} | (
            model.model_extra or {}
        )


def unwrap_partial(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function itself, and the keywords that are bound to it."""
    return (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})


def _field(name: str, hint: Any, default: Any, described: str | None) -> tuple[Any, Any]:
    """What the function says itself, in `Annotated` or in a `Field` as the default, goes before ours."""
    kind, *notes = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
    if isinstance(default, FieldInfo):
        notes, default = [*notes, default], ...
    given = [note for note in notes if isinstance(note, FieldInfo)]
    texts = [note if isinstance(note, str) else getattr(note, "documentation", None) for note in notes]
    ours: dict[str, Any] = {}
    if not any(note.description for note in given) and (
        text := next(filter(None, [*texts, described]), None)
    ):
        ours["description"] = text
    if not any(note.alias or note.validation_alias for note in given):
        ours["alias"] = name
    annotated = Annotated[(kind, *notes, pydantic.Field(**ours))]  # type: ignore[valid-type]
    return (annotated, pydantic.Field() if default is ... else default)


def _as_sent(hint: Any) -> Any:
    """A message cannot hold a Django object. A task that names a model gets its key, and its base class
    loads it."""
    django = sys.modules.get("django.db.models")
    if django and isinstance(hint, type) and issubclass(hint, django.Model):
        return Annotated[int | str, f"The primary key of the {hint.__name__}."]
    return hint


def _parameters(function: Any, tool: str, takes_any: bool, of_task: bool) -> Iterator[tuple[str, Any, Any]]:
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
        if p.name == "context" and p.annotation is p.empty:
            raise DefinitionError(
                f"Tool '{tool}': Claude would fill in its parameter `context`. Write `context: Context` for "
                "Celeriac's, or give it the type that Claude should send."
            )
        if p.kind is p.VAR_KEYWORD and (
            takes_any or (of_task and parameters[0].kind is p.POSITIONAL_OR_KEYWORD)
        ):
            continue
        if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise DefinitionError(
                f"Tool '{tool}': Claude passes arguments by name, so it cannot fill '{p}'. "
                "Give the function named parameters, or take a list or a dict."
            )
        hint = hints.get(p.name, Any)
        yield p.name, _as_sent(hint) if of_task else hint, ... if p.default is p.empty else p.default


def _build(
    name: str, fields: dict[str, Any], extra: Extra = "forbid"
) -> tuple[type[pydantic.BaseModel], Schema]:
    config = pydantic.ConfigDict(extra=extra, coerce_numbers_to_str=True)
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


def alternatives(root: Schema, node: Any) -> Iterator[Schema]:
    """The schemas that a value may match, with references and unions opened."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            pending += [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())]
            pending.append(root.get("$defs", {}).get(str(node.get("$ref")).rpartition("/")[2]))
            yield node


def forgive(schema: Schema, arguments: bytes, refused: set[str]) -> dict[str, Any]:
    """Mend the usual slips in the arguments that were refused: null for one that is left out, and a list, an
    object or a number as a JSON string."""
    given: dict[str, Any] = json.loads(arguments)
    for name in refused & given.keys() & schema["properties"].keys():
        kinds = {kind for node in alternatives(schema, schema["properties"][name]) for kind in _types(node)}
        if given[name] is None and name not in schema.get("required", ()):
            del given[name]
        elif isinstance(given[name], str) and kinds and "string" not in kinds:
            with contextlib.suppress(ValueError, RecursionError):
                given[name] = json.loads(given[name])
        elif type(given[name]) in (int, float) and kinds <= {"string", "null"}:
            given[name] = str(given[name])
    return given


def _types(node: Schema) -> list[str]:
    kinds = node.get("type", [])
    return [kinds] if isinstance(kinds, str) else list(kinds)


def showable(schema: Schema) -> list[str]:
    """The parameters whose values may appear in task events: those that can be no secret."""

    def may_hide_one(node: Schema) -> bool:
        return bool(
            node.get("writeOnly")
            or node.get("format") == "password"
            or node.get("type") in ("object", "array")
        )

    properties = schema.get("properties", {}).items()
    return [name for name, node in properties if not any(map(may_hide_one, alternatives(schema, node)))]
