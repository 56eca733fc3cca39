"""What Flower's `/metrics` gains. The counters live in Redis, so they outlast any process."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from celeriac.app import Celeriac
from celeriac.errors import CeleriacError
from celeriac.store.records import Status
from celeriac.store.run_store import RunStore, as_dict
from celeriac.views.fleet import queue_name
from celeriac_workers.loops import engine_loop

_BUCKETS = ("0.01", "0.1", "1", "10", "60", "600", "+Inf")  # As in runs.lua.


class RunMetrics(Collector):
    def __init__(self, app: Celeriac) -> None:
        self._app = app

    def collect(self) -> Iterator[Metric]:
        with contextlib.suppress(CeleriacError):  # Flower's own metrics still go out while Redis is away.
            yield from engine_loop.wait(_gauges(self._app.store))
            yield from engine_loop.wait(_counters(self._app.store))


async def _gauges(store: RunStore) -> list[Metric]:
    runs = GaugeMetricFamily("celeriac_runs", "Stored runs", labels=["status"])
    for status, count in zip(
        Status, await store.values(*(("ZCARD", f"index:*:{s}") for s in Status)), strict=True
    ):
        runs.add_metric([status], int(count))
    depth = GaugeMetricFamily(
        "celeriac_queue_depth", "Calls and turns that wait for a free slot", labels=["queue"]
    )
    age = GaugeMetricFamily(
        "celeriac_queue_oldest_seconds", "Age of the oldest unclaimed message", labels=["queue"]
    )
    for queue in await store.names(("HKEYS", "queues")):
        [sent], [behind], oldest = await store.read(
            ("ZCARD", f"sent:{queue}"),
            ("HGET", "queues", queue),
            ("ZRANGE", f"sent:{queue}", 0, 0, "WITHSCORES"),
        )
        depth.add_metric(
            [queue_name(store, queue)], int(sent) + msgspec.json.decode(behind).get("backlog", 0)
        )
        age.add_metric([queue_name(store, queue)], (store.now - float(oldest[1])) / 1000 if oldest else 0)
    return [runs, depth, age]


async def _counters(store: RunStore) -> list[Metric]:
    [pairs] = await store.read(("HGETALL", "metrics"))
    counts: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for field, amount in as_dict(pairs).items():
        name, part, label = field.split("|", 2)
        counts[name][label][part] = float(amount)

    latency = HistogramMetricFamily(
        "celeriac_tool_seconds", "From a call's start to its outcome", labels=["tool"]
    )
    wait = HistogramMetricFamily(
        "celeriac_queue_wait_seconds", "From a message to its claim", labels=["queue"]
    )
    for family, name in ((latency, "tool_seconds"), (wait, "wait_seconds")):
        for label, parts in counts[name].items():
            buckets = zip(
                _BUCKETS, itertools.accumulate(parts.get(bucket, 0) for bucket in _BUCKETS), strict=True
            )
            family.add_metric([queue_name(store, label)], list(buckets), parts.get("sum", 0))
    calls = CounterMetricFamily(
        "celeriac_calls", "Calls that started, by outcome", labels=["tool", "outcome"]
    )
    for tool, parts in counts["calls"].items():
        for outcome, count in parts.items():
            calls.add_metric([tool, outcome], count)
    tokens = CounterMetricFamily("celeriac_tokens", "Tokens", labels=["agent", "kind"])
    cost = CounterMetricFamily("celeriac_cost_usd", "Cost in US dollars", labels=["agent"])
    for agent, parts in counts["usage"].items():
        cost.add_metric([agent], parts.get("usd", 0))
        for kind in (part for part in parts if part.endswith("_tokens")):
            tokens.add_metric([agent, kind.removesuffix("_tokens")], parts[kind])
    return [latency, wait, calls, tokens, cost]
