"""A message in the log is JSON or, where that saves room, zlib's compression of it. A reply that holds the
run's answer stays JSON, since Lua reads the answer from it."""

import zlib

AT_ONCE = 2  # Each may hold megabytes of attachments.
# Shorter ones gain little. Longer ones hold attachments, which gain little too and would hold the loop.
_SHORTEST, _LONGEST = 700, 500_000


def pack(message: bytes) -> bytes:
    if _SHORTEST <= len(message) <= _LONGEST:
        return min(message, zlib.compress(message, 3), key=len)
    return message


def unpack(stored: bytes) -> bytes:
    return stored if stored[:1] in (b"{", b"") else zlib.decompress(stored)
