"""`celery worker`, with our pool and our defaults."""

import gc
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from celery import signals

from celeriac_workers.celery.binding import Binding
from celeriac_workers.celery.pool import beside
from celeriac_workers.celery.pool.dispatcher import DEFAULT_SLOTS
from celeriac_workers.celery.pool.pool import Pool
from celeriac_workers.errors import ConfigError

_NEEDS_PROCESSES = ("--time-limit", "--soft-time-limit", "--max-tasks-per-child", "--max-memory-per-child")


def run_worker(binding: Binding, flags: Sequence[str]) -> None:
    # Celery would load Pygments to colour the output of other commands, and does without it.
    sys.modules.setdefault("pygments", None)  # type: ignore[arg-type]
    from celery.bin.base import CLIContext
    from celery.bin.worker import worker

    if sys.modules["pygments"] is None:
        del sys.modules["pygments"]
    signals.celeryd_after_setup.connect(_collect_again)
    defaults, names_a_pool = [], any(re.match(r"-P|--pool\b", flag) for flag in flags)
    if binding.attached and not names_a_pool:
        signals.celeryd_init.connect(_take_calls)
    if not binding.attached:
        # Several workers on one machine need names of their own, and none needs to hear the others.
        defaults = ["-n", f"celeriac-{os.getpid()}@%h", "--without-gossip", "--without-mingle"]
        defaults += ["--heartbeat-interval", "5"]
        if not names_a_pool:
            _refuse_what_needs_processes(flags)
            binding.celery.conf.update(worker_pool=Pool, worker_concurrency=DEFAULT_SLOTS)
    # Not through the `celery` command, which would load its shell and Flower into every worker.
    worker.params += [
        option for kind in ("worker", "preload") for option in binding.celery.user_options[kind]
    ]
    worker.main([*defaults, *flags], "celeriac worker", obj=CLIContext(binding.celery, None, None))


def _take_calls(conf: Any, options: dict[str, Any], **_: Any) -> None:
    beside.take_calls(options.get("concurrency") or conf.worker_concurrency)


def _refuse_what_needs_processes(flags: Sequence[str]) -> None:
    for flag in flags:
        if (name := flag.partition("=")[0]) in _NEEDS_PROCESSES:
            raise ConfigError(
                f"{name} needs a process per task, and this pool has none. Add -P prefork, or give "
                "tools timeout=."
            )


def _collect_again(**_: Any) -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # At the default of 700, collections take a tenth of a busy worker's time.
    gc.enable()
