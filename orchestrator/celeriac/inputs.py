"""What callers hand in: ids, context, tenants and ages. All is checked here, before anything is stored."""

import contextlib
import re
import time
import uuid
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from types import NoneType
from typing import Any, get_args

import msgspec

from celeriac.errors import InvalidInput
from celeriac_workers.tools import results
from celeriac_workers.tools.context import seconds

MAX_CONTEXT_BYTES = 1_000_000
MAX_LABELS = 20
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AGE = re.compile(r"(\d*\.?\d+) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)")


def check_id(run_id: object) -> str:
    text = str(run_id)
    if not 0 < len(text) <= 200 or not text.isprintable() or text != text.strip() or not text.strip("."):
        raise InvalidInput(f"{text!r} cannot be a run's id. Use 1 to 200 printable characters.")
    return text


def encode_value(value: Any, what: str) -> tuple[bytes, bytes]:
    try:
        return results.encode(value)
    except Exception as error:
        raise InvalidInput(f"{what} cannot be stored: {error}.") from error


def encode_context(context: Mapping[str, Any] | None) -> bytes:
    if context is None:
        return b""
    data, attachments = encode_value(context, "context=")
    if attachments or len(data) > MAX_CONTEXT_BYTES or not isinstance(msgspec.json.decode(data), dict):
        raise InvalidInput(
            "context= must be a dict of plain data, under 1 MB. Pass ids, and look things up in tools."
        )
    return data


def check_position(after: int | str | None) -> int:
    if not str(after or 0).strip().isdecimal():
        raise InvalidInput(f"after={after!r} is not an event's id. Pass the last `event.id` that you saw.")
    return min(int(after or 0), 2**40)


def read_age(age: timedelta | float | str) -> float:
    """In seconds."""
    if isinstance(age, str) and age.strip().endswith("M"):
        raise InvalidInput(
            f"{age!r} could be minutes or months. Write `min` for minutes, and months in days."
        )
    if isinstance(age, str) and (found := _AGE.fullmatch(age.strip().lower())):
        return float(found[1]) * _SECONDS[found[2][0]]
    if isinstance(age, timedelta | int | float) and 0 <= seconds(age) < 1e10:
        return seconds(age)
    raise InvalidInput(
        f"{age!r} is no length of time. Write it with a unit: 90s, 30m (minutes), 12h, 30d or 4w."
    )


def expect(error: type[Exception], **given: tuple[object, Any]) -> None:
    """Each keyword is an argument, with its value and the types that it takes."""
    for name, (value, kind) in given.items():
        if not isinstance(value, kind):
            wanted = " or ".join(k.__name__ for k in get_args(kind) or [kind] if k is not NoneType)
            raise error(f"{name}= takes {wanted}, not {type(value).__name__}.")


def check_tenant(tenant: object) -> str | None:
    if tenant is None:
        return None
    text = str(tenant) if isinstance(tenant, str | int | uuid.UUID) else ""
    if not 0 < len(text) <= 200 or not text.isprintable():
        raise InvalidInput(f"{tenant!r} cannot name a tenant. Use an id of 1 to 200 printable characters.")
    return text


def check_labels(labels: Mapping[str, object] | None) -> dict[str, str]:
    expect(InvalidInput, labels=(labels, Mapping | None))
    given = (labels or {}).items()
    plain = {str(name): str(value) for name, value in given if isinstance(value, str | int | uuid.UUID)}
    fits = all(
        0 < len(name) <= 200 >= len(value) and (name + value).isprintable() for name, value in plain.items()
    )
    if not fits or not len(given) == len(plain) <= MAX_LABELS:
        raise InvalidInput(
            f"labels= takes up to {MAX_LABELS} names, each with text or an id of up to 200 printable "
            "characters."
        )
    return plain


def check_priority(error: type[Exception], priority: object) -> int:
    if not isinstance(priority, int) or abs(priority) > 1000:
        raise error(f"priority={priority!r} is no priority. Give a whole number from -1000 to 1000.")
    return int(priority)


def read_since(since: date | timedelta | str | None) -> float:
    """In seconds since 1970. A date or a time with no zone is in UTC."""
    if isinstance(since, str):
        with contextlib.suppress(ValueError):
            since = datetime.fromisoformat(since.strip().upper().replace("/", "-"))
    if isinstance(since, date):
        moment = since if isinstance(since, datetime) else datetime(since.year, since.month, since.day)
        return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), 0)
    if (
        since is None
        or isinstance(since, timedelta)
        or (isinstance(since, str) and _AGE.fullmatch(since.strip().lower()))
    ):
        return 0 if since is None else max(time.time() - read_age(since), 0)
    raise InvalidInput(
        f"since={since!r} is no time. Give a date, year first, as in 2030-01-31, or an age such as 7d."
    )
