"""Once a reply is stored, its streamed pieces are kept as `SIZE,DELAY`: bytes of the reply's text, and
milliseconds since the piece before. A piece of thinking begins with a `t`. The `reply` event says where
they begin. `lua/excerpts.lua` packs them."""

from typing import Any

import msgspec

from celeriac.store import keys, log
from celeriac.store.link import Link

_SAID = b'"said":'
_AT_ONCE = 500


def spoken(message: bytes) -> dict[str, str]:
    """A reply's text and thinking, by the type of their events."""
    blocks: list[dict[str, Any]] = msgspec.json.decode(message)["content"]
    return {kind: "".join(b[kind] for b in blocks if b["type"] == kind) for kind in ("text", "thinking")}


async def read(link: Link, run_id: str, first: int, count: int) -> list[bytes]:
    key = keys.events(run_id)
    found = await link.values([("LRANGE", key, first, first + count - 1)])
    packed = [at for at, event in enumerate(found) if event[:1] != b"{"]
    if not packed:
        return found
    count, start = len(found), first
    while not any(map(_closes, found[packed[-1] :])):
        if not (
            more := await link.values([("LRANGE", key, first + len(found), first + len(found) + _AT_ONCE)])
        ):
            return []  # It is being pruned.
        found += more
    end = next(at for at in range(packed[-1], len(found)) if _closes(found[at]))
    replies = [
        (first + at, msgspec.json.decode(event)["said"])
        for at, event in enumerate(found[: end + 1])
        if _closes(event)
    ]
    if (begins := replies[0][1]["from"]) < first:
        found[:0], start = await link.items(key, begins, first), begins
    messages = await link.values([("LINDEX", keys.log(run_id), said["message"]) for _, said in replies])
    if not all(messages):
        return []
    for (position, said), message in zip(replies, messages, strict=True):
        texts = {kind: text.encode() for kind, text in spoken(log.unpack(message)).items()}
        offsets, time = dict.fromkeys(texts, 0), said["at"]
        for at in range(said["from"] - start, position - start):
            if found[at][:1] != b"{":
                kind = "thinking" if found[at].startswith(b"t") else "text"
                size, delay = map(int, found[at].removeprefix(b"t").split(b","))
                text = texts[kind][offsets[kind] : offsets[kind] + size].decode()
                offsets[kind], time = offsets[kind] + size, time + delay
                found[at] = msgspec.json.encode({"type": kind, "text": text, "at": time})
    return found[first - start : first - start + count]


def _closes(event: bytes) -> bool:
    return _SAID in event and msgspec.json.decode(event)["type"] == "reply"
