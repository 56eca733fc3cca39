"""One step from a library's value towards JSON's own types. No library is imported here: one whose value
has come is loaded already.

Nothing is taken for a list merely because it iterates. That would lose its labels without a word.
"""

import collections
import dataclasses
import enum
import io
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import msgspec
import pydantic_core

Plain = Callable[[Any], Any]


def is_a(value: Any, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in names)


def refuse(value: Any, remedy: str = "return plain data") -> ValueError:
    return ValueError(f"a {type(value).__name__} has no JSON form; {remedy}")


def simpler(value: Any, plain: Plain) -> Any:
    """`plain` makes any value plain, for a library's serializer that meets one it does not know."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(str(value) if is_a(value, "django.utils.functional", "LazyObject") else value)
    if isinstance(value, type):
        raise refuse(value, "return an instance, not a class")
    if hasattr(type(value), "__mapper__"):  # Even if it is a dataclass or a pydantic model too.
        raise refuse(value, "select the columns that Claude may see, as in select(User.id, User.name)")
    if hasattr(type(value), "__pydantic_serializer__"):
        return _pydantic(value, plain)
    for convert in (_numpy, _pandas, _polars, _database, _django, _record, _collection):
        if (found := convert(value)) is not NotImplemented:
            return found
    if isinstance(value, PurePath | Fraction | collections.UserString):
        return str(value)
    if isinstance(value, float):
        return float(value)
    try:
        return pydantic_core.to_jsonable_python(value)
    except pydantic_core.PydanticSerializationError:
        raise refuse(value) from None


def _pydantic(value: Any, plain: Plain) -> Any:
    """Its own JSON, so that what it masks or excludes stays hidden."""

    def dump(mode: str, **options: Any) -> Any:
        fallback = plain if mode == "json" else None
        return type(value).__pydantic_serializer__.to_python(
            value, mode=mode, fallback=fallback, warnings=False, **options
        )

    try:
        return dump("json")
    except UnicodeDecodeError:  # It holds bytes that are no text, such as a picture's.
        fields: dict[str, Any] = {}
        for name in dump("python", by_alias=False):
            try:
                fields |= dump("json", include={name})
            except UnicodeDecodeError:
                fields[name] = getattr(value, name)
        return fields


def _numpy(value: Any) -> Any:
    if not is_a(value, "numpy", "ndarray", "generic"):
        return NotImplemented
    if value.dtype.names:
        return iter(value) if value.ndim else {name: value[name] for name in value.dtype.names}
    if value.dtype.char in "MmgG":  # As Python's types, these would lose their unit or their digits.
        text = value.astype(str)
        return sys.modules["numpy"].ma.masked_equal(text, "NaT").tolist()
    return iter(value) if value.size > 10**6 and type(value).__name__ == "ndarray" else value.tolist()


def _pandas(value: Any) -> Any:
    if not type(value).__module__.startswith("pandas") and not is_a(value, "pandas", "DataFrame", "Series"):
        return NotImplemented
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.Series):
        if _only_counts(value.index):
            return _cells(value)
        if value.index.is_unique and value.index.nlevels == 1:
            return dict(zip(_cells(value.index), _cells(value), strict=True))
        value = value.to_frame("value" if value.name is None else value.name)
    if isinstance(value, pandas.DataFrame):
        names = [".".join(filter(None, map(str, c))) if isinstance(c, tuple) else c for c in value.columns]
        columns = [_cells(value.iloc[:, at]) for at in range(len(names))]
        for level in reversed(range(0 if _only_counts(value.index) else value.index.nlevels)):
            name = value.index.names[level]
            name = ("index" if value.index.nlevels == 1 else f"level_{level}") if name is None else name
            names.insert(0, f"{name} (index)" if name in names else name)
            columns.insert(0, _cells(value.index.get_level_values(level)))
        return _rows(names, zip(*columns, strict=True))
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return list(value) if isinstance(value, pandas.MultiIndex) else _cells(value)
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Timestamp | pandas.Timedelta):
        return value.isoformat()
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    raise refuse(value, "return a DataFrame or a Series, as .sum() or .agg() gives")


def _only_counts(index: Any) -> bool:
    return index.name is None and is_a(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)


def _cells(column: Any) -> list[Any]:
    return [
        None if missing else cell
        for cell, missing in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]


def _rows(names: Sequence[Any], rows: Any) -> Iterator[dict[Any, Any]]:
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"two of its columns are named {twice[0]!r}; rename one")
    return (dict(zip(names, row, strict=True)) for row in rows)


def _polars(value: Any) -> Any:
    if is_a(value, "polars", "DataFrame"):
        return _rows(value.columns, zip(*map(_polars, value.get_columns()), strict=True))
    if is_a(value, "polars", "Series"):
        has_nanoseconds = getattr(value.dtype, "time_unit", None) == "ns"  # Python's times have none.
        return (value.dt.to_string("iso:strict") if has_nanoseconds else value).to_list()
    if is_a(value, "polars", "LazyFrame"):
        raise refuse(value, "return its .collect()")
    if is_a(value, "pyarrow", "Table", "RecordBatch"):
        return _rows(value.column_names, zip(*(column.to_pylist() for column in value.columns), strict=True))
    if is_a(value, "pyarrow", "Array", "ChunkedArray", "Scalar"):
        return value.as_py() if is_a(value, "pyarrow", "Scalar") else value.to_pylist()
    return NotImplemented


def _database(value: Any) -> Any:
    if is_a(value, "sqlalchemy.engine", "Row"):
        return next(_rows(value._fields, [value]))
    if is_a(value, "sqlite3", "Row") or is_a(value, "asyncpg", "Record"):
        return next(_rows(list(value.keys()), [tuple(value)]))
    if is_a(value, "sqlalchemy.orm", "Query"):
        return iter(value)
    if hasattr(value, "fetchone") and getattr(value, "description", None):  # A cursor.
        names = [column[0] for column in value.description]
        return (
            next(_rows(names, [row])) if type(row) is tuple else row for row in iter(value.fetchone, None)
        )
    return NotImplemented


def _django(value: Any) -> Any:
    if is_a(value, "django.utils.functional", "Promise") or is_a(
        value, "i18nfield.strings", "LazyI18nString"
    ):
        return str(value)
    if is_a(value, "django.db.models", "Model"):  # All its fields would give away a password's hash.
        raise refuse(value, "return the fields that Claude may see, with .values(...) or model_to_dict")
    if is_a(value, "django.db.models", "Manager"):
        raise refuse(value, "return its .values(...)")
    if is_a(value, "django.db.models", "QuerySet"):
        return iter(value)
    if is_a(value, "django.http.response", "HttpResponseBase"):
        raise refuse(value, "return its data")
    return NotImplemented


def _record(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__attrs_attrs__"):
        return sys.modules["attr"].asdict(value, recurse=False)
    if isinstance(value, msgspec.Struct):
        config, fields = (
            value.__struct_config__,
            zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True),
        )
        tag = {} if config.tag is None else {config.tag_field: config.tag}
        return tag | {name: item for name, item in fields if item is not msgspec.UNSET}
    if isinstance(value, msgspec.Raw):
        return msgspec.json.decode(value)
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else NotImplemented


def _collection(value: Any) -> Any:
    if isinstance(value, Mapping):
        # A query string's or a form's mapping shows one value of a key, and may hold several.
        every = next(
            (getattr(value, n) for n in ("getlist", "getall", "get_list") if hasattr(type(value), n)), None
        )
        return {key: every(key) if every and len(every(key)) > 1 else value[key] for key in value}
    if isinstance(value, io.StringIO | io.BytesIO):
        return value.getvalue()
    if isinstance(value, io.IOBase):
        raise refuse(value, "return what it holds, or File(path)")
    if isinstance(value, Sequence | Set | MappingView | Iterator) and not isinstance(
        value, collections.UserString
    ):
        return (item for item in value)  # type: ignore[union-attr]
    return NotImplemented
