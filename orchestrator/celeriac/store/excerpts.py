"""A value that is in the log as well is stored as a pointer into it. `lua/excerpts.lua` is the other half.

A pointer is a zero byte, which begins no JSON, and then `[message, offset, length, is_escaped]`. An escaped
value is in the log as the inside of a JSON string.
"""

from collections.abc import Iterable, Sequence

import msgspec

from celeriac.store import keys, log
from celeriac.store.link import Link, gone
from celeriac.store.schema import read_round
from celeriac_workers.engine import keys as engine_keys

SHORTEST = 200
_MOST_MISSES = 20
_read_pointer = msgspec.json.Decoder(tuple[int, int, int, bool]).decode


def locate(message: bytes, at: int, values: Iterable[tuple[str, bytes]]) -> dict[str, str]:
    """A pointer for each of these fields whose value is in `message`, which has the place `at` in the log."""
    pointers, offset, misses = {}, 0, 0
    for field, value in values:
        if misses == _MOST_MISSES:
            break
        misses += 1
        for form in (msgspec.json.encode(value.decode())[1:-1], value):
            if (found := message.find(form, offset)) >= 0:
                pointers[field] = (
                    "\0" + msgspec.json.encode([at, found, len(form), form is not value]).decode()
                )
                offset, misses = found + len(form), misses - 1
                break
    return pointers


async def resolve(link: Link, rounds: Sequence[str], values: list[bytes]) -> list[bytes]:
    """Each value is of the round in the same place. One with no round is no JSON, and so no pointer."""
    pointers = {
        at: _read_pointer(value[1:]) for at, value in enumerate(values) if value[:1] == b"\0" and rounds[at]
    }
    if not pointers:
        return values
    places = list({(rounds[at], pointer[0]): None for at, pointer in pointers.items()})
    docs = await link.values([("HGET", engine_keys.round(round_id), "round") for round_id, _ in places])
    if all(docs):
        asked = [
            ("LINDEX", keys.log(read_round(doc).scope), n) for doc, (_, n) in zip(docs, places, strict=True)
        ]
        messages = dict(zip(places, map(log.unpack, await link.values(asked)), strict=True))
    if not (all(docs) and all(messages.values())):
        raise gone()
    for at, (number, offset, length, is_escaped) in pointers.items():
        found = messages[rounds[at], number][offset : offset + length]
        values[at] = msgspec.json.decode(b'"%s"' % found).encode() if is_escaped else found
    return values
