"""A prompt with `{column}` for a row's values."""

import json
import re
from collections.abc import Iterator
from typing import Any

from celeriac import prompting
from celeriac.errors import InvalidInput
from celeriac.maps.tables import Row, Table, plain_name
from celeriac_workers.tools.media import File

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = [found[1] for found in _FIELD.finditer(text) if found[1] is not None]

    def prompts(self, table: Table) -> Iterator[prompting.Prompt]:
        places = {field: _place(field, table) for field in self.fields}
        return (self._fill(places, row) for row in table.rows())

    def check(self, table: Table) -> int:
        """Read all, so that nothing is spent on a file with a fault. Returns the number of rows."""
        if not self.fields and not table.path.is_dir():
            raise InvalidInput(f"The prompt names no column. Put one in braces: {_choices(table)}.")
        count = 0
        for row, prompt in zip(table.rows(), self.prompts(table), strict=True):
            count += 1
            try:
                prompting.to_blocks(prompt)
            except InvalidInput as error:
                raise InvalidInput(f"{row.place} of {table.path}: {error}") from None
        return count

    def _fill(self, places: dict[str, int], row: Row) -> prompting.Prompt:
        text = _FIELD.sub(
            lambda found: found[0][0] if found[1] is None else as_text(row.values[places[found[1]]]),
            self._text,
        )
        return [File(row.file), text] if row.file else text


def _choices(table: Table) -> str:
    return ", ".join(f"{{{name[:60]}}}" for name in table.columns[:50] if name) or "none"


def _place(field: str, table: Table) -> int:
    exact = [at for at, name in enumerate(table.columns) if name == field]
    places = exact or [at for at, name in enumerate(table.columns) if plain_name(name) == plain_name(field)]
    if len(places) > 1:
        raise InvalidInput(f"{table.path} has {len(places)} columns named {field!r}. Rename all but one.")
    if not places:
        raise InvalidInput(
            f"{table.path} has no column {field!r}. It has {_choices(table)}. For a brace itself, write two."
        )
    return places[0]
