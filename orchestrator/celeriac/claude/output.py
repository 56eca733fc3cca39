"""Typed answers: the schema that the API enforces, and the validation that it cannot."""

import re
from functools import cached_property
from typing import Any

import msgspec
import pydantic

from celeriac.errors import DefinitionError
from celeriac_workers.tools.schema import explain

_FENCE = re.compile(r"\A```(?:json)?\n|\n```\Z")  # A model that was asked in words may add one.


class InvalidAnswer(ValueError):
    """Says what is wrong with it."""


class OutputType:
    def __init__(self, agent: str, kind: Any) -> None:
        self._agent = agent
        try:
            self._adapter = pydantic.TypeAdapter(kind)
            self.schema = self._adapter.json_schema()
        except pydantic.PydanticUserError as error:
            raise DefinitionError(
                f"Agent '{agent}': output={kind!r} has no JSON schema. Use a pydantic model."
            ) from error
        if problem := unenforceable(self.schema):
            raise DefinitionError(
                f"Agent '{agent}': the API cannot produce output={kind!r}, which {problem}."
            )
        # The API wants an object at the root.
        self._wrapped = self.schema.get("type") != "object"

    @cached_property
    def format(self) -> dict[str, Any]:
        from anthropic import transform_schema

        schema = dict(self.schema)
        if self._wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"], **definitions}
        return {"type": "json_schema", "schema": transform_schema(schema)}

    @property
    def fields(self) -> list[str]:
        """Of an answer that is an object, as it is dumped."""
        schema = self._adapter.json_schema(by_alias=False, mode="serialization")
        return list(schema.get("properties", ()))

    def check(self, text: str) -> bytes:
        """The answer's JSON."""
        answer = _FENCE.sub("", text.strip()).encode()
        try:
            if self._wrapped:
                answer = bytes(msgspec.json.decode(answer, type=_Wrapped).value)
            self._adapter.validate_json(answer)
        except pydantic.ValidationError as error:
            raise InvalidAnswer(explain(error)) from None
        except ValueError as error:
            raise InvalidAnswer(str(error)) from None
        return answer

    def load(self, answer: bytes) -> Any:
        try:
            return self._adapter.validate_json(answer)
        except pydantic.ValidationError as error:
            raise DefinitionError(
                f"This answer was given for an earlier output= of the agent '{self._agent}', and does "
                "not fit the "
                f"present one ({explain(error)}). Give new fields a default, or read it from messages()."
            ) from None


class _Wrapped(msgspec.Struct):
    value: msgspec.Raw


def unenforceable(schema: dict[str, Any]) -> str | None:
    """Why the API cannot hold a model to this schema."""
    return _unsupported(schema, schema.get("$defs", {}), ())


def _unsupported(node: Any, definitions: dict[str, Any], path: tuple[str, ...]) -> str | None:
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        if name in path:
            return "contains itself. Use a flat list with ids"
        return _unsupported(definitions[name], definitions, (*path, name))
    if node.get("type") == "object" and "properties" not in node:
        return "has a free-form dict. Use a model, or a list of models with a key field"
    if "prefixItems" in node or not node.keys() & {"type", "anyOf", "oneOf", "allOf", "enum", "const"}:
        return "has a tuple or a value of any type. Give each value a named, typed field"
    children = [*node.get("properties", {}).values(), *node.get("anyOf", ()), *node.get("oneOf", ())]
    children += [node["items"]] if "items" in node else []
    return next(filter(None, (_unsupported(child, definitions, path) for child in children)), None)
