"""A large value is stored in pieces, under FIELD, FIELD:1, FIELD:2 and so on.

The first holds what a turn usually shows of it. Readers go on until they have the job's size, so a
piece may have any length.
"""

from collections.abc import Iterator

FIRST, LATER = 128 * 1024, 2 * 1024 * 1024


def cut(value: bytes) -> list[bytes]:
    return [value[:FIRST], *after_the_first(value)]


def after_the_first(value: bytes) -> Iterator[bytes]:
    return (value[at : at + LATER] for at in range(FIRST, len(value), LATER))


def field(name: str, job_field: str, number: int = 0) -> str:
    return f"{name}:{job_field}:{number}" if number else f"{name}:{job_field}"
