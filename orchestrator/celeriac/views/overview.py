"""The last day at a glance."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from celeriac.store.listing import Filter
from celeriac.store.run_store import RunStore

_TOOLS_SHOWN = 3
_NOT_THE_TOOLS_FAULT = ("ok", "denied", "cancelled")


@dataclass
class Hour:
    at: int
    started: int = 0
    failed: int = 0
    usd: float = 0


@dataclass
class ToolFigures:
    name: str
    calls: int
    failures: int
    mean_milliseconds: float


@dataclass
class Overview:
    need_a_person: int
    hours: list[Hour]
    slowest: list[ToolFigures]
    most_failing: list[ToolFigures]


async def load(store: RunStore) -> Overview:
    counters = await store.fleet.counters()
    hours = {hour: Hour(hour * 3_600_000) for hour in range(counters.this_hour - 23, counters.this_hour + 1)}
    by_tool: dict[str, Counter[str]] = defaultdict(Counter)
    for number, hour in hours.items():
        for (name, part, label), amount in counters.by_hour.get(number, {}).items():
            if name == "runs" and part in ("started", "failed"):
                setattr(hour, part, getattr(hour, part) + int(amount))
            elif (name, part) == ("usage", "usd"):
                hour.usd += amount
            elif name == "calls":
                by_tool[label].update(
                    calls=int(amount), failures=int(amount) * (part not in _NOT_THE_TOOLS_FAULT)
                )
            elif (name, part) == ("tool_seconds", "sum"):
                by_tool[label]["milliseconds"] += round(amount * 1000)
    tools = [
        ToolFigures(name, sums["calls"], sums["failures"], sums["milliseconds"] / max(sums["calls"], 1))
        for name, sums in by_tool.items()
    ]
    return Overview(
        (await store.listing.page(Filter(needs_person=True), 0, 0))[1],
        list(hours.values()),
        sorted(tools, key=lambda tool: -tool.mean_milliseconds)[:_TOOLS_SHOWN],
        sorted((tool for tool in tools if tool.failures), key=lambda tool: -tool.failures)[:_TOOLS_SHOWN],
    )
