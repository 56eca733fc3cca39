"""Start to result with echo tools and an instant model.

This machine's speed drifts, so Celeriac and one peer are up together and take turns. Each pass gives a ratio.
"""

import contextlib
import importlib
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import servers, work

OURS = (
    "ours",
    "attached",
    "attached:serve_on_threads",
    "attached:serve_on_rabbitmq",
    "attached:serve_on_rabbitmq_and_threads",
)
# Its label, the program that it needs, and whether its calls can leave the process.
PEERS = {
    "stock_celery": ("Stock Celery", None, True),
    "temporal": ("Temporal", "temporal", True),
    "temporal:serve_locally": ("Temporal, local activities", "temporal", False),
    "pydantic_ai_temporal": ("Pydantic AI on Temporal", "temporal", False),
    "dbos_queue": ("DBOS, queue", "postgres", True),
    "dbos_queue:serve_as_steps": ("DBOS, steps", "postgres", False),
    "sdk_runner": ("SDK runner", None, False),
    "stock_celery:serve_on_rabbitmq": ("Stock Celery, RabbitMQ", "rabbitmq-server", True),
}
SETTINGS = ("one", "two", "slow")
WARM_UP = 3  # Seconds.
# The prompts that start at once, and the number of passes.
ROWS = {
    "1 call": ([work.prompt(1, 1)], 100),
    "100 calls": ([work.prompt(1, 100)], 15),
    "1,000 calls": ([work.prompt(1, 1000)], 5),
    "20 turns of 8": ([work.prompt(20, 8)], 7),
    "50 runs, 5 turns of 8": ([work.prompt(5, 8)] * 50, 3),
}
PROGRAM = {"A program of 1,101 calls": ([work.PROGRAM], 3)}


def _drive(system, pipe):
    """In a process of its own, so that no system runs among another's threads and garbage."""
    module, _, function = system.partition(":")
    serve = getattr(importlib.import_module(f"benchmarks.systems.{module}"), function or "serve")
    with tempfile.TemporaryDirectory() as name, servers.model(Path(name)), serve(Path(name)) as run_all:
        run_all([work.prompt(1, 1)])  # Returns once the worker is up.
        warm_at = time.monotonic() + WARM_UP
        while time.monotonic() < warm_at:
            run_all([work.prompt(1, 1)])
        while prompts := pipe.recv():
            began = time.perf_counter()
            answers = run_all(prompts)
            took = (time.perf_counter() - began) * 1000
            if answers != ["done"] * len(prompts):
                raise RuntimeError(f"{system} answered {answers[:3]}")
            pipe.send(took)


@contextlib.contextmanager
def timer(system):
    """Yields a function from prompts to milliseconds."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (driver := context.Process(target=_drive, args=(system, theirs))).start()
    theirs.close()

    def measure(prompts):
        ours.send(prompts)
        return ours.recv()

    try:
        measure([work.prompt(1, 1)])
        yield measure
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        driver.join()


def _cell(ours, peer, prompts, passes):
    """The first pass is not counted."""
    pairs = []
    for number in range(passes + 1):
        took = {one: one(prompts) for one in ((ours, peer) if number % 2 else (peer, ours))}
        pairs.append((took[ours], took[peer]))
    ratios = [theirs / own for own, theirs in pairs[1:]]
    low, ratio, high = statistics.quantiles(ratios, method="inclusive")
    own, theirs = (statistics.median(times) for times in zip(*pairs[1:], strict=True))
    return f"**{ratio:.1f}x** ({low:.1f}-{high:.1f}), {own:,.0f} / {theirs:,.0f}"


def compare(own, peers, setting):
    if setting != "one":
        os.environ["BENCH_APART"] = "1"
    peers = peers or [name for name, (*_, spreads) in list(PEERS.items())[:-1] if spreads or setting == "one"]
    print("The peer's time over ours: its median and quartiles by pass, then our ms / the peer's\n")
    print("| |", " | ".join(ROWS), "|\n|---|" + "---|" * len(ROWS), flush=True)
    with servers.slowed() if setting == "slow" else contextlib.nullcontext(), timer(own) as ours:
        for name in peers:
            label, program, spreads = PEERS[name]
            if not spreads and setting != "one":
                sys.exit(f"{label} is measured with one worker only.")
            if program and not shutil.which(program):
                print(
                    f"Left out {label}: `{program}` is not on PATH. See docs/performance.md.", file=sys.stderr
                )
                continue
            with timer(name) as peer:
                print(
                    f"| {label} |",
                    " | ".join(_cell(ours, peer, *row) for row in ROWS.values()),
                    "|",
                    flush=True,
                )
                for title, row in PROGRAM.items() if name == "pydantic_ai_temporal" else ():
                    print(f"{title}, against its code mode: {_cell(ours, peer, *row)}", file=sys.stderr)
