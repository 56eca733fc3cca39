"""Start to result with echo tools and an instant model, for each system in turn."""

import concurrent.futures
import importlib
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import servers, work

SYSTEMS = {
    "ours": ("Celeriac", None),
    "stock_celery": ("Stock Celery", None),
    "attached": ("Attached", None),
    "attached:serve_on_threads": ("Attached, threads", None),
    "attached:serve_on_rabbitmq": ("Attached, RabbitMQ", "rabbitmq-server"),
    "attached:serve_on_rabbitmq_and_threads": ("Attached, RabbitMQ, threads", "rabbitmq-server"),
    "stock_celery:serve_on_rabbitmq": ("Stock Celery, RabbitMQ", "rabbitmq-server"),
    "temporal": ("Temporal", "temporal"),
    "dbos_queue": ("DBOS, queue", "postgres"),
    "dbos_steps": ("DBOS, steps", "postgres"),
    "sdk_runner": ("SDK runner", None),
}
WARM_UP = 3  # Seconds.
# Runs at once, turns, calls per turn, and how often it is measured.
ROWS = {
    "One round of 1 call": (1, 1, 1, 200),
    "One round of 100": (1, 1, 100, 15),
    "One round of 1,000": (1, 1, 1000, 5),
    "20 turns of 8": (1, 20, 8, 9),
    "50 runs at once, 5 turns of 8": (50, 5, 8, 5),
}


def measure(system: str) -> dict[str, list[float]]:
    """Milliseconds. Each row is run once first, unmeasured."""
    timings: dict[str, list[float]] = {}
    module, _, function = system.partition(":")
    serve = getattr(importlib.import_module(f"benchmarks.systems.{module}"), function or "serve")
    with tempfile.TemporaryDirectory() as name, servers.model(Path(name)), serve(Path(name)) as run_all:
        run_all([work.prompt(1, 1)])  # Returns once the worker is up.
        warm_at = time.monotonic() + WARM_UP
        while time.monotonic() < warm_at:
            run_all([work.prompt(1, 1)])
        for row, (runs, turns, calls, repeats) in ROWS.items():
            for _ in range(repeats + 1):
                began = time.perf_counter()
                answers = run_all([work.prompt(turns, calls)] * runs)
                timings.setdefault(row, []).append((time.perf_counter() - began) * 1000)
                if answers != ["done"] * runs:
                    raise RuntimeError(f"{system} answered {answers[:3]}")
            print(f"{system}, {row}: {statistics.median(timings[row][1:]):,.1f} ms", file=sys.stderr)
    return {row: times[1:] for row, times in timings.items()}


def compare(systems: list[str]) -> None:
    results = {}
    for system in systems:
        label, program = SYSTEMS[system]
        if program and not shutil.which(program):
            print(f"Left out {label}: `{program}` is not on PATH. See docs/performance.md.")
            continue
        # A fresh process each, so that no system runs among another's threads and garbage.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            results[label] = fresh.submit(measure, system).result()

    print("\nMedian ms (quartiles), and how many times as long as the first column\n")
    print("| Work |", " | ".join(results), "|\n|---|" + "---|" * len(results))
    for row in ROWS:
        cells, base = [], statistics.median(next(iter(results.values()))[row])
        for timings in results.values():
            low, median, high = statistics.quantiles(timings[row], method="inclusive")
            digits = int(median < 100)
            ratio = f" **{median / base:.1f}x**" if cells else ""
            cells.append(f"{median:,.{digits}f} ({low:,.{digits}f}-{high:,.{digits}f}){ratio}")
        print(f"| {row} |", " | ".join(cells), "|")
    runs, turns, calls, _ = ROWS[row]
    rates = (
        f"{runs * turns * calls * 1000 / statistics.median(timings[row]):,.0f}"
        for timings in results.values()
    )
    print("| The same, in calls/s |", " | ".join(rates), "|")
