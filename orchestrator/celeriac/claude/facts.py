"""What one model, behind one endpoint, can do. It is learnt from the Models API and from refusals."""

import enum
from typing import Any

import msgspec


class Feature(enum.StrEnum):
    """What we ask for unbidden, and can do without."""

    THRESHOLD = "threshold"
    """The server compacts by itself."""
    SUMMARIZE = "summarize"
    """It compacts when asked."""
    EAGER_INPUT = "eager_input"
    LONG_CACHE = "long_cache"
    AUTOMATIC_CACHE = "automatic_cache"
    CACHE = "cache"
    FORMAT = "format"
    """It holds an answer to a schema."""


class Facts(msgspec.Struct, omit_defaults=True, frozen=True):
    lacks: tuple[Feature, ...] = ()
    max_tokens: int | None = None
    window: int | None = None

    def __or__(self, other: "Facts") -> "Facts":
        if other == UNKNOWN:
            return self
        return Facts(
            tuple(dict.fromkeys(self.lacks + other.lacks)),
            min(filter(None, (self.max_tokens, other.max_tokens)), default=None),
            min(filter(None, (self.window, other.window)), default=None),
        )


UNKNOWN = Facts()


def from_models_api(about: dict[str, Any]) -> Facts:
    lacks = []
    for feature, path in (
        (Feature.THRESHOLD, ("context_management", "compact_20260112")),
        (Feature.SUMMARIZE, ("compaction", "summarize")),
        (Feature.FORMAT, ("structured_outputs",)),
    ):
        node = about.get("capabilities") or {}
        for name in path:
            node = node.get(name) or {}
            if node.get("supported") is False:
                lacks.append(feature)
    return Facts(tuple(dict.fromkeys(lacks)), about.get("max_tokens"), about.get("max_input_tokens"))
