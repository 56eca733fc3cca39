"""A server's own JSON schema, in the form that the API takes."""

import json
import re
from collections.abc import Mapping
from typing import Any

import jsonschema  # type: ignore[import-untyped]

from celeriac_workers.tools.resources import Resource
from celeriac_workers.tools.schema import InvalidArguments, Schema, alternatives, forgive

_UNIONS = ("oneOf", "anyOf", "allOf")


class SchemaParameters:
    def __init__(self, schema: Schema) -> None:
        self.resources: Mapping[str, Resource] = {}
        self.context: list[str] = []
        self._validator = jsonschema.validators.validator_for(schema)(schema)
        # The API takes no union at the root, so Claude is shown all properties. Validation still applies it.
        forms: dict[str, list[Any]] = {}
        for node in alternatives(schema, schema):
            for name, form in node.get("properties", {}).items():
                forms[name] = [*forms.get(name, []), form] if form not in forms.get(name, []) else forms[name]
        self.names = list(forms)
        self._theirs = {name: name for name in forms if not re.search(r"[^\w.-]|^$|.{65}", name, re.ASCII)}
        for name in [name for name in forms if name not in self._theirs]:
            legal = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:56] or "_"
            while legal in self._theirs:
                legal += "_"
            self._theirs[legal] = name
        shown = {theirs: ours for ours, theirs in self._theirs.items()}
        self._shown = shown
        self.schema: Schema = {key: value for key, value in schema.items() if key not in (*_UNIONS, "$ref")}
        self.schema["type"] = "object"
        self.schema["properties"] = {
            shown[n]: each[0] if len(each) == 1 else {"anyOf": each} for n, each in forms.items()
        }
        required = [name for node in (schema, *schema.get("allOf", ())) for name in node.get("required", ())]
        if required:
            self.schema["required"] = [shown.get(name, name) for name in dict.fromkeys(required)]
        choices = [
            node["required"] for key in _UNIONS[:2] for node in schema.get(key, ()) if node.get("required")
        ]
        if choices:
            sets = " or ".join(
                f"({', '.join(shown.get(name, name) for name in choice)})" for choice in choices
            )
            self.schema["description"] = f"{schema.get('description', '')} Give {sets}.".strip()

    def validate(self, arguments: bytes) -> dict[str, Any]:
        given = self._as_theirs(json.loads(arguments))
        if errors := list(self._validator.iter_errors(given)):
            paths = [inner.absolute_path for error in errors for inner in (error, *error.context)]
            refused = {self._shown.get(path[0], path[0]) for path in paths if path}
            given = self._as_theirs(forgive(self.schema, arguments, refused))
        if problems := [f"{e.json_path}: {e.message}" for e in self._validator.iter_errors(given)]:
            raise InvalidArguments("; ".join(problems[:10]))
        return given

    def _as_theirs(self, given: dict[str, Any]) -> dict[str, Any]:
        return {self._theirs.get(name, name): value for name, value in given.items()}
