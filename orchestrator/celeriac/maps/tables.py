"""The rows of a CSV file, a JSON Lines file or a folder. They are read anew for each pass."""

import contextlib
import csv
import itertools
import json
import unicodedata
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from celeriac.errors import InvalidInput

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 50
JSON_LINES = (".jsonl", ".ndjson", ".json")


class Row(NamedTuple):
    place: str
    """For messages."""
    values: list[Any]
    file: Path | None = None


def plain_name(column: str) -> str:
    return " ".join(unicodedata.normalize("NFC", column).casefold().split())


class Table:
    columns: list[str]
    separator = ","

    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> Iterator[Row]:
        raise NotImplementedError

    @contextlib.contextmanager
    def _text(self) -> Iterator[IO[str]]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                yield file
        except UnicodeDecodeError:
            raise InvalidInput(f"{self.path} is not UTF-8 text. Save it as CSV in UTF-8.") from None


def open_table(path: Path, wanted: Sequence[str]) -> Table:
    """`wanted` are columns that it is known to have, by which a header is told from a title."""
    if path.is_dir():
        return Folder(path)
    if not path.is_file():
        raise InvalidInput(f"{path} is read more than once, so it cannot be a pipe. Save it as a file.")
    return JsonLines(path) if path.suffix.lower() in JSON_LINES else Csv(path, wanted)


class Folder(Table):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns = ["file"]
        found = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        self.names = sorted(
            name.as_posix() for name in found if not any(p.startswith(".") for p in name.parts)
        )

    def rows(self) -> Iterator[Row]:
        return (Row(name, [name], self.path / name) for name in self.names)


class JsonLines(Table):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns = list({name: None for _, found in self._objects() for name in found})

    def rows(self) -> Iterator[Row]:
        return (Row(place, [found.get(name) for name in self.columns]) for place, found in self._objects())

    def _objects(self) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._text() as file:
            for number, line in enumerate(file, 1):
                found = None
                with contextlib.suppress(ValueError, RecursionError):
                    found = json.loads(line)
                if isinstance(found, dict):
                    yield f"Line {number:,}", found
                elif line.strip():
                    raise InvalidInput(
                        f"Line {number:,} of {self.path} is no JSON object. Put one on each line."
                    )


class Csv(Table):
    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        super().__init__(path)
        csv.field_size_limit(max(csv.field_size_limit(), 2**26))
        names = set(map(plain_name, wanted))
        candidates = []
        for separator in _SEPARATORS:
            with contextlib.closing(self._records(separator, strict=False)) as records:
                first = list(itertools.islice(records, _HEADER_WITHIN))
            for at, (line, cells) in enumerate(first):
                filled = list(filter(None, map(plain_name, cells)))
                named, below = len(names.intersection(filled)), first[at + 1 : at + 6]
                heads = named > 0 and 2 * sum(len(row) == len(cells) for _, row in below) > len(below)
                candidates.append(((named, heads, len(filled)), line, separator, cells))
        if not candidates:
            raise InvalidInput(f"{path} is empty. Give it a header, and a row for each item.")
        # The row with the most of the wanted columns, then one as wide as those below it, then the widest.
        _, self._header_line, separator, header = max(candidates, key=lambda found: found[0])
        self.separator, self._separator = (separator, separator) if header[1:] else (",", _NO_SEPARATOR)
        self.columns = [name.strip() for name in header]

    def rows(self) -> Iterator[Row]:
        width = len(self.columns)
        for line, cells in self._records(self._separator, strict=True):
            if line <= self._header_line:
                continue
            if any(map(str.strip, cells[width:])):
                raise InvalidInput(
                    f"Line {line:,} of {self.path} has {len(cells)} cells, and its header has {width}. "
                    f"Put quotes around a cell that holds {self._separator!r}."
                )
            yield Row(f"Line {line:,}", [*cells[:width], *[""] * (width - len(cells))])

    def _records(self, separator: str, strict: bool) -> Generator[tuple[int, list[str]], None, None]:
        """Those that are not blank, each with its first line."""
        with self._text() as file:
            reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict), 1
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, [cell.replace("\r\n", "\n") for cell in cells]
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InvalidInput(
                    f"Line {line:,} of {self.path} cannot be read ({error}). Close its quotes, and "
                    "double those inside a cell."
                ) from None
