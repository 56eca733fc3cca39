"""Celeriac alone: large work beside a tenth of it, recovery, and what waiting costs. Needs Linux's /proc."""

import asyncio
import collections
import contextlib
import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import redis

from benchmarks import servers
from benchmarks.systems import ours
from benchmarks.work import prompt
from celeriac.testing import Reply, ScriptedClaude
from celeriac.testing.buckets import Buckets
from celeriac.testing.waiting import wait_until
from celeriac_workers.loops import engine_loop

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Lab(contextlib.ExitStack):
    """A fresh Redis and model."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.enter_context(servers.model(self.folder))
        os.environ["CELERIAC_URL"] = self.enter_context(servers.redis(self.folder, "always"))
        self.redis = redis.Redis.from_url(os.environ["CELERIAC_URL"])
        self.callback(ours.app.binding.disconnect)

    def workers(self, count, *flags):
        def serving():
            return len(engine_loop.wait(ours.app.store.fleet.workers()))

        wanted = serving() + count
        started = [self.enter_context(ours.worker(self.folder, *flags)) for _ in range(count)]
        wait_until(lambda: serving() >= wanted, "workers", 120)
        return started


def run(*work, **reply):
    started = ours.scaler.start(prompt(*work, **reply))
    if started.result() != "done":
        raise RuntimeError(started.result())
    return started


def start_many(count, text, **options):
    async def start():
        return [
            r
            for at in range(0, count, 1000)
            for r in await asyncio.gather(
                *(ours.scaler.astart(text, **options) for _ in range(min(count - at, 1000)))
            )
        ]

    return asyncio.run(start())


def timed(action, repeats=1):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def megabytes(process, field="VmRSS"):
    return (
        int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6
    )


def cpu_seconds(process):
    return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15])) / os.sysconf(
        "SC_CLK_TCK"
    )


def at_two_sizes(lab, sizes, action, *flags):
    for size in sizes:
        [worker] = lab.workers(1, *flags)
        run(1, 1)
        before, took = megabytes(worker), timed(lambda size=size: action(size))
        yield f"{size:,}: {took:.2f} s, worker's peak +{megabytes(worker, 'VmHWM') - before:.0f} MB"
        worker.terminate()
        worker.wait()


@case
def round_in_small_deltas(lab):
    yield from at_two_sizes(lab, (1000, 10_000), lambda calls: run(1, calls, delta_size=20))


@case
def async_calls_of_one_second(lab):
    yield from at_two_sizes(lab, (200, 2000), lambda calls: run(1, calls, "nap", {"seconds": 1}), "-c", 2000)


@case
def runs_streaming_for_five_seconds(lab):
    yield from at_two_sizes(
        lab, (50, 500), lambda runs: [r.result() for r in start_many(runs, prompt(0, 0, seconds=5))]
    )


@case
def slot_bound_workers(lab):
    lab.workers(1, "-Q", "turns")
    rates = []
    for added, total in ((1, 1), (7, 8)):
        lab.workers(added, "-Q", "tools", "-c", 4)
        run(1, 4 * total, "work", {"seconds": 0.1})
        rates.append(160 * total / timed(lambda total=total: run(1, 160 * total, "work", {"seconds": 0.1})))
    yield (
        f"4 slots, 100 ms calls: {rates[0]:.0f} calls/s on one worker, {rates[1]:.0f} on eight: "
        f"{rates[1] / rates[0]:.1f}x"
    )


@case
def stock_pools(lab):
    for pool, slots in (("prefork", 4), ("threads", 100)):
        [worker] = lab.workers(1, "-P", pool, "-c", slots)
        run(8, 8)
        one, wide = timed(lambda: run(1, 1), 30), timed(lambda: run(1, 1000), 3)
        yield f"{pool}: one call {one * 1000:.0f} ms, a round of 1,000 {wide * 1000:,.0f} ms"
        worker.terminate()
        worker.wait()


@case
def eight_calls_of_one_second(lab):
    lab.workers(2, "-c", 4)
    yield f"on two workers of four slots: {timed(lambda: run(1, 8, 'work', {'seconds': 1}), 3):.2f} s"


@case
def early_start(lab):
    lab.workers(1, "-c", 2)
    late, early = (
        timed(lambda tool=tool: run(1, 40, tool, {"seconds": 0.1}, seconds=2), 3) for tool in ("work", "nap")
    )
    yield (
        f"2 s to write 40 calls, 2 s to run them: {late:.2f} s, or {early:.2f} s if read_only: "
        f"{late / early:.2f}x"
    )


@case
def redis_cpu(lab):
    def used():
        info = lab.redis.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    lab.workers(1)
    run(1, 1)
    for runs, turns, calls in ((1, 10, 1000), (100, 10, 8)):
        before = used()
        for started in start_many(runs, prompt(turns, calls)):
            started.result()
        yield (
            f"rounds of {calls:,}: {(used() - before) / (runs * turns * calls) * 1e6:.0f} µs a call, "
            "turns included"
        )


@case
def waiting_runs(lab):
    [worker] = lab.workers(1)
    run(1, 1)
    yield f"a worker that has taken a turn: {megabytes(worker):.0f} MB"
    total, empty = 0, lab.redis.info()["used_memory"]
    for count in (1000, 9000):
        start_many(count, prompt(1, 1, "gated"))
        total += count
        wait_until(
            lambda total=total: lab.redis.zcard("celeriac:{celeriac}:index:*:waiting") == total,
            "waiting",
            120,
        )
        time.sleep(1)
        before = cpu_seconds(worker)
        time.sleep(10)
        size = (lab.redis.info()["used_memory"] - empty) / total / 1000
        yield (
            f"{total:,}: {size:.1f} kB each, conversation included; "
            f"the worker uses {(cpu_seconds(worker) - before) * 10:.1f}% of a core"
        )


@case
def two_thousand_turns(lab):
    [worker] = lab.workers(1)
    started, marks = ours.scaler.start(prompt(2000, 1, "text", {"size": 6000})), []
    for event in started.events():
        if event.type == "reply" and event.turn % 200 == 0:
            marks.append((event.at, megabytes(worker), lab.redis.info()["total_net_output_bytes"]))
    for turns, (before, after) in (("201-400", marks[:2]), ("1,801-2,000", marks[-2:])):
        per_turn = (
            f"{(after[0] - before[0]) / 200:.1f} ms and {(after[2] - before[2]) / 200_000:.0f} kB "
            "from Redis a turn"
        )
        yield f"turns {turns}: {per_turn}, worker {after[1]:.0f} MB"
    yield from interfaces(lab, started)


@case
def recovery(lab):
    for name, fault in (("kill -9", signal.SIGKILL), ("a frozen worker", signal.SIGSTOP)):
        [victim] = lab.workers(1)
        started = ours.scaler.start(prompt(1, 8, "nap", {"seconds": 999}))
        wait_until(lambda started=started: [c.attempt for c in started.calls()] == [1] * 8, "calls")
        [heir] = lab.workers(1)
        victim.send_signal(fault)
        took = timed(
            lambda started=started: wait_until(
                lambda: {c.attempt for c in started.calls()} == {2}, "the rescue", 60
            )
        )
        yield f"{name}: calls run again after {took:.1f} s"
        held = "celeriac:{celeriac}:claims:*"
        took = timed(
            lambda started=started, held=held: (
                started.cancel(),
                wait_until(lambda: not lab.redis.keys(held), "the cancel"),
            )
        )
        heir.terminate()
        heir.wait()
    yield f"cancel: the calls' code has stopped after {took * 1000:.0f} ms"


def command(*arguments):
    return timed(
        lambda: subprocess.run(
            [sys.executable, "-m", "celeriac", *arguments], capture_output=True, check=True
        ),
        3,
    )


def pages(lab, *paths):
    port = servers.free_port()
    with servers.python(lab.folder, "celeriac", "flower", f"--port={port}", port=port):
        return [
            timed(lambda path=path: urllib.request.urlopen(f"http://127.0.0.1:{port}{path}").read(), 3) * 1000
            for path in paths
        ]


def interfaces(lab, done):
    python = ", ".join(
        f"{name} {timed(getattr(done, name)) * 1000:,.0f}" for name in ("messages", "calls", "export", "fork")
    )
    yield (
        f"ms for {python}, `show` {command('show', done.id) * 1000:,.0f}, its page "
        f"{pages(lab, f'/run/{done.id}')[0]:,.0f}"
    )


@case
def large_runs(lab):
    lab.workers(1)
    yield f"ten results of 1 MB: {timed(lambda: run(1, 10, 'text', {'size': 10**6}), 3) * 1000:.0f} ms"
    yield from (f"that run: {line}" for line in interfaces(lab, run(1, 10, "text", {"size": 10**6})))
    yield from (f"10,000 calls: {line}" for line in interfaces(lab, run(1, 10_000)))


@case
def stored_runs(lab):
    total = 0
    for count in (10_000, 90_000):
        start_many(count, prompt(0, 0))
        total += count
        first, last, metrics = pages(lab, "/runs", f"/runs?status=running&offset={total - 50}", "/metrics")
        python = f"app.runs() {timed(ours.app.runs, 5) * 1000:.1f}, `runs` {command('runs') * 1000:.0f}"
        yield (
            f"{total:,}: ms for {python}, first page {first:.0f}, last page {last:.0f}, metrics {metrics:.0f}"
        )


def longest_steps(lab, started):
    """Cancel, export, prune and import a run, with Redis's slow log on."""
    saved, figures = [], []
    actions = {
        "cancel": started.cancel,
        "export": lambda: saved.append(started.export()),
        "prune": lambda: ours.app.prune(older_than=0),
        "import": lambda: ours.app.import_run(saved[0]),
    }
    lab.redis.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
    for name, action in actions.items():
        lab.redis.slowlog_reset()
        took = timed(action)
        longest = max((entry["duration"] for entry in lab.redis.slowlog_get(100_000)), default=0)
        figures.append(f"{name} {took:.2f} s ({longest / 1000:.0f} ms)")
    ours.app.prune(older_than=0)
    return ", ".join(figures)


def waiting(text, calls):
    """A run in whose tree this many calls wait for approval."""
    started = ours.scaler.start(text)
    asked = (event for event in started.events() if event.type == "call_waiting")
    collections.deque(itertools.islice(asked, calls), 0)
    return started


@case
def steps_on_a_tree(lab):
    lab.workers(1)
    for branches in (20, 200):
        leaves = prompt(1, 199, "leaf", {"prompt": prompt(1, 1, "gated")})
        started = waiting(prompt(1, branches, "branch", {"prompt": leaves}), branches * 199)
        yield f"{branches * 200:,} runs: {longest_steps(lab, started)}"


@case
def steps_on_a_round(lab):
    lab.workers(1)
    for calls in (1000, 10_000):
        yield f"{calls:,} calls: {longest_steps(lab, waiting(prompt(1, calls, 'gated'), calls))}"


@case
def steps_on_a_long_run(lab):
    lab.workers(1)
    for turns in (200, 2000):
        yield f"{turns:,} turns: {longest_steps(lab, run(turns, 1, 'text', {'size': 6000}))}"


@case
def pacing(lab):
    """The buckets begin nearly empty, so that what is used is what has filled in."""
    for limits in ({"requests": 3000}, {"input-tokens": 2_000_000}, {"output-tokens": 1_000_000}):
        [(measure, limit)] = limits.items()
        sizes = itertools.cycle([500, 4000, 1500, 200, 2500])  # Words.
        with ScriptedClaude(
            lambda _, sizes=sizes: Reply("word " * (next(sizes) // 4), seconds=0.3, delta_size=500),
            strict=False,
            keep=0,
        ) as claude:
            claude.limits = buckets = Buckets(limits, filled=0.01)
            os.environ.update(claude.env)
            runs = [ours.scaler.start(f"{number} " + "word " * next(sizes)) for number in range(600)]
            workers = lab.workers(2)
            wait_until(
                lambda claude=claude: claude.limits.taken[next(iter(claude.limits.taken))], "a request"
            )
            began = time.monotonic()
            for started in runs:
                started.result()
            allowed = limit * ((time.monotonic() - began) / 60 + 0.01)
            used = buckets.taken[measure] / allowed
            yield f"{measure}: {used:.0%} of the limit, {buckets.refused} refused for 600 runs"
            for worker in workers:
                worker.terminate()
                worker.wait()


@case
def chat_beside_bulk(lab):
    lab.workers(1)

    def chat():
        ours.scaler.start(prompt(1, 1), priority=1).result()

    timed(chat, 20)
    idle = timed(chat, 50)
    bulk = start_many(300, prompt(1000, 50))
    wait_until(lambda: bulk[-1].info().turn, "the bulk to get going", 120)
    before, began = ours.app.usage().total.turns, time.monotonic()
    busy = timed(chat, 50)
    rate = (ours.app.usage().total.turns - before - 100) * 50 / (time.monotonic() - began)
    yield f"{idle * 1000:.1f} ms idle, {busy * 1000:.1f} ms beside {rate:,.0f} calls/s: {busy / idle:.1f}x"


@case
def small_tenant_beside_large(lab):
    def ten():
        for started in start_many(10, prompt(1, 1), tenant="small"):
            started.result()

    start_many(10_000, prompt(1, 1), tenant="large")
    lab.workers(1)
    busy, left = timed(ten, 15), ours.app.count(tenant="large", status="running")
    wait_until(lambda: not ours.app.count(tenant="large", status="running"), "the large tenant", 600)
    alone = timed(ten, 5)
    yield f"ten runs: {alone * 1000:.0f} ms alone, {busy * 1000:.0f} ms beside {left:,} that are still live"


@case
def start_up(lab):
    yield f"`--help` {command('--help') * 1000:.0f} ms, a worker {timed(lambda: lab.workers(1)):.1f} s"


def report(names):
    for name in names:
        print(name.replace("_", " ").capitalize())
        with Lab() as lab:
            for line in CASES[name](lab):
                print("  ", line, flush=True)
