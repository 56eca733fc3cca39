"""Writing a table's rows with their answers."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from pydantic_core import to_jsonable_python

from celeriac.maps.map import Answer
from celeriac.maps.tables import Table, plain_name
from celeriac.maps.template import as_text
from celeriac_workers.text import repair

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)*([eE][+-]?[0-9]+)?")


def write(
    file: IO[str], as_csv: bool, table: Table, fields: list[str], answers: Iterable[Answer[Any]]
) -> None:
    """`fields` are those of a typed answer. With none, the answer is one column."""
    header = list(table.columns)
    for name in (*(fields or ["answer"]), "error"):
        while plain_name(name) in map(plain_name, header):
            name = f"claude_{name}"
        header.append(name)
    rows = _rows(table, fields, answers)
    if as_csv:
        # All in quotes, so that a program which expects another separator still splits no cell.
        writer = csv.writer(file, delimiter=table.separator, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)
    else:
        names = [
            name if name and header.index(name) == at else f"{name}_{at + 1}"
            for at, name in enumerate(header)
        ]
        for row in rows:
            file.write(repair(json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False)) + "\n")


def _rows(table: Table, fields: list[str], answers: Iterable[Answer[Any]]) -> Iterator[list[Any]]:
    for row, answer in zip(table.rows(), answers, strict=True):
        value = to_jsonable_python(answer.value, by_alias=False)
        given = [(value or {}).get(name) for name in fields] if fields else [value]
        yield [*row.values, *given, answer.error and answer.error.reason]


def _cell(value: Any) -> str:
    text = repair(as_text(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
