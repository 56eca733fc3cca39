"""What each model takes, by the API's docs and by recorded traffic."""

import re
from dataclasses import dataclass
from typing import Any

_NAME = re.compile(r"claude-(?:(3)-(?:(\d)-)?)?(?:opus|sonnet|haiku|fable|mythos)(?:-(\d)(?:-(\d)\b)?)?")
_NEWEST = (5, 6)


@dataclass(frozen=True)
class Model:
    name: str
    version: tuple[int, int]

    @classmethod
    def named(cls, name: str) -> "Model | None":
        if not (found := _NAME.search(name)):
            return cls(name, _NEWEST) if "claude" in name else None
        major, minor = (found[1], found[2]) if found[1] else (found[3], found[4])
        return cls(name, (int(major or 5), int(minor or 0)))

    @property
    def is_recent(self) -> bool:
        """It compacts, has the large window, and takes no prefill."""
        return self.version >= (4, 6)

    @property
    def always_thinks(self) -> bool:
        """And its thinking is bound to the conversation."""
        return self.version >= (5, 1)

    @property
    def max_tokens(self) -> int:
        return 128_000 if self.is_recent else 64_000 if self.version >= (4, 0) else 4096

    @property
    def window(self) -> int:
        return 1_000_000 if self.is_recent else 200_000

    def described(self) -> dict[str, Any]:
        compacts = {"supported": self.is_recent}
        capabilities = {
            "context_management": {"supported": True, "compact_20260112": compacts},
            "compaction": compacts | {"summarize": compacts},
            "structured_outputs": {"supported": self.version >= (4, 5)},
        }
        limits = {"max_tokens": self.max_tokens, "max_input_tokens": self.window}
        return {"type": "model", "id": self.name, "capabilities": capabilities, **limits}
