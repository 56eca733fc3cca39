"""What the API derives from a request's prefix: signatures, summaries and the prompt cache."""

import hashlib
import json
import re
import time
from typing import Any

import msgspec

from celeriac.testing.script import Block, blocks_of, text_of

_SHORTEST_CACHED = 512
_TOKENS_PER_ATTACHMENT = 1500
_NOTED = re.compile(r"<scripted-summary>(.*)</scripted-summary>")


def sign(prefix: bytes, text: str) -> str:
    return hashlib.sha256(prefix + text.encode()).hexdigest()


def _without_markers(blocks: list[Block]) -> list[Block]:
    return [
        {k: v for k, v in b.items() if k != "cache_control"} if "cache_control" in b else b for b in blocks
    ]


def attachments(blocks: list[Block]) -> list[Block]:
    inner = [
        b for block in blocks if block["type"] == "tool_result" for b in blocks_of(block.get("content", []))
    ]
    return [block for block in blocks + inner if block["type"] in ("image", "document")]


class History:
    """The messages from the newest summary on, with a digest and a token count for each prefix."""

    def __init__(self, body: dict[str, Any]) -> None:
        messages = [(message["role"], blocks_of(message["content"])) for message in body["messages"]]
        summaries = [i for i, (_, blocks) in enumerate(messages) if _is_summary(blocks[0])]
        self.live = messages[summaries[-1] if summaries else 0 :]
        self.prompt, self.turn = text_of(messages[0][1]), 0
        first = self.live[0][1][0]
        if noted := _NOTED.search(first.get("text") or (first["content"] if _is_summary(first) else "")):
            self.prompt, self.turn = json.loads(noted[1])
        self.turn += sum(role == "assistant" and not _is_summary(blocks[-1]) for role, blocks in self.live)

        self._head = [*body.get("tools", ()), *blocks_of(body.get("system", []))]
        head = msgspec.json.encode(
            _without_markers([part for part in self._head if not part.get("defer_loading")])
        )
        self.digests, self.tokens = [hashlib.sha256(head).digest()], [len(head) // 4]
        for role, blocks in self.live:
            encoded = msgspec.json.encode([role, _without_markers(blocks)])
            files = [len(b["source"]["data"]) for b in attachments(blocks) if b["source"]["type"] == "base64"]
            # The API's own summary stands for what it replaced, so that later thinking stays valid.
            stands_for = _is_summary(blocks[-1]) and blocks[-1].get("signature", "").rpartition(".")[0]
            digest = hashlib.sha256(self.digests[-1] + encoded).digest()
            self.digests.append(bytes.fromhex(stands_for) if stands_for else digest)
            self.tokens.append(
                self.tokens[-1] + (len(encoded) - sum(files)) // 4 + len(files) * _TOKENS_PER_ATTACHMENT
            )

    def summary(self, signed: bool) -> Block:
        """It holds what a script needs to go on: the prompt and the turn."""
        content = f"<scripted-summary>{json.dumps([self.prompt[:1000], self.turn])}</scripted-summary>"
        signature = {"signature": f"{self.digests[-1].hex()}.{sign(b'', content)}"} if signed else {}
        return {"type": "compaction", "content": content, **signature}

    def markers(self, top_level: Any) -> list[tuple[int, str]]:
        """Each marked prefix, with its lifetime."""
        placed = enumerate([self._head, *(blocks for _, blocks in self.live)])
        found = [
            (at, block["cache_control"])
            for at, blocks in placed
            for block in blocks
            if "cache_control" in block
        ]
        found += [(len(self.live), top_level)] if top_level else []
        return [(at, marker.get("ttl", "5m")) for at, marker in found]


def _is_summary(block: Block) -> bool:
    return block["type"] == "compaction" and bool(block.get("content"))


class PromptCache:
    def __init__(self) -> None:
        self._expiries: dict[tuple[str, bytes], float] = {}

    def usage(self, body: dict[str, Any], history: History) -> dict[str, Any]:
        markers = self._markers(body, history)
        last, ttl = markers[-1] if markers else (-1, "5m")
        now = time.monotonic()
        hits = [
            at for at in range(last + 1) if self._expiries.get((body["model"], history.digests[at]), 0) > now
        ]
        read = history.tokens[hits[-1]] if hits else 0
        written = history.tokens[last] - read if markers else 0
        return {
            "input_tokens": history.tokens[-1] - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0}
            | {f"ephemeral_{ttl}_input_tokens": written},
            "output_tokens": 1,
        }

    def store(self, body: dict[str, Any], history: History) -> None:
        """Entries can be read from when the reply that writes them begins."""
        for at, ttl in self._markers(body, history):
            self._expiries[body["model"], history.digests[at]] = time.monotonic() + (
                3600 if ttl == "1h" else 300
            )

    def _markers(self, body: dict[str, Any], history: History) -> list[tuple[int, str]]:
        return [
            m for m in history.markers(body.get("cache_control")) if history.tokens[m[0]] >= _SHORTEST_CACHED
        ]
