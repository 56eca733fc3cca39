"""A process that a tool forks should be like a script's child, and not like a copy of the worker."""

import multiprocessing
import os
import signal
import threading

from celeriac_workers.telemetry import current_job

_HANDLED = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1}
_forking = threading.local()
_in_worker = False


def allow() -> None:
    """Call this in each process of a worker."""
    global _in_worker
    if not _in_worker:
        os.register_at_fork(before=_before, after_in_parent=_unblock, after_in_child=_in_child)
    _in_worker = True


def allow_in_pool_process() -> None:
    """multiprocessing lets no daemon have children, and prefork's processes are marked as daemons."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    # billiard's own type of key refuses to be handed to a child that multiprocessing spawns.
    config.update(daemon=False, authkey=bytes(config["authkey"]))


def _before() -> None:
    # The worker forks its own pool from its main thread, outside any job.
    is_a_guests = current_job.get()[1] != "-" or threading.current_thread() is not threading.main_thread()
    # Held back until the handlers are gone, so that a quick terminate() cannot reach the worker's.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED) if is_a_guests else None


def _unblock() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.mask is not None:
        for number in _HANDLED:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _unblock()
