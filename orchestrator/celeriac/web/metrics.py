"""What Flower's `/metrics` gains. The counters live in Redis, so they outlast any process."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from celeriac.app import Celeriac
from celeriac.errors import CeleriacError
from celeriac.store.run_store import RunStore
from celeriac_workers.loops import engine_loop

_BUCKETS = ("0.01", "0.1", "1", "10", "60", "600", "+Inf")  # As in metrics.lua.


class RunMetrics(Collector):
    def __init__(self, app: Celeriac) -> None:
        self._app = app

    def collect(self) -> Iterator[Metric]:
        with contextlib.suppress(CeleriacError):  # Flower's own metrics still go out while Redis is away.
            yield from engine_loop.wait(_gauges(self._app.store))
            if self._app.registry.history:
                lag = engine_loop.wait(self._app.store.copies.lag())
                yield GaugeMetricFamily(
                    "celeriac_history_waiting", "Ended runs that are not copied yet", lag.runs
                )
                yield GaugeMetricFamily(
                    "celeriac_history_lag_seconds", "Since the oldest of them ended", lag.seconds
                )
            yield from engine_loop.wait(_counters(self._app.store))


async def _gauges(store: RunStore) -> list[Metric]:
    runs = GaugeMetricFamily("celeriac_runs", "Runs in Redis", labels=["status"])
    for status, count in (await store.runs.count_by_status()).items():
        runs.add_metric([status], int(count))
    depth = GaugeMetricFamily(
        "celeriac_queue_depth", "Calls and turns that wait for a free slot", labels=["queue"]
    )
    age = GaugeMetricFamily(
        "celeriac_queue_oldest_seconds", "Age of the oldest unclaimed message", labels=["queue"]
    )
    for queue in await store.fleet.queues():
        load = await store.fleet.load_on(queue)
        depth.add_metric([store.fleet.queue_name(queue)], load.depth)
        age.add_metric([store.fleet.queue_name(queue)], load.oldest_seconds)
    return [runs, depth, age]


async def _counters(store: RunStore) -> list[Metric]:
    counts: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for (name, part, label), amount in (await store.fleet.counters()).totals.items():
        counts[name][label][part] = amount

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
            family.add_metric([store.fleet.queue_name(label)], list(buckets), parts.get("sum", 0))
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
