"""An app under test: on a local Redis, with a worker and the scripted model."""

import contextlib
import dataclasses
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

from celeriac.app import Celeriac
from celeriac.builtins.sleep import WAKING
from celeriac.runs.run import Run
from celeriac.store.records import Call
from celeriac.testing.script import Script
from celeriac.testing.server import ScriptedClaude
from celeriac.testing.waiting import wait_until
from celeriac_workers.celery.pool.embedded import embedded_worker
from celeriac_workers.loops import engine_loop


class Harness(contextlib.ExitStack):
    """With `killable`, the worker is a forked process; otherwise tools run in this one."""

    def __init__(self, app: Celeriac, script: Script, redis_url: str, killable: bool = False) -> None:
        super().__init__()
        self.app, self._pid = app, 0
        self.claude = self.enter_context(ScriptedClaude(script))
        self._replace("client", self.claude.client)
        self._replace("sends_notices", not app.binding.attached)  # Its broker is the real one.
        if history := app.registry.history:
            folder = self.enter_context(tempfile.TemporaryDirectory())
            self._replace(
                "history", history := dataclasses.replace(history, url=f"sqlite:///{folder}/runs.db")
            )
            self.callback(history.database.get().engine.dispose)
        self.enter_context(app.connected_to(redis_url))
        if killable:
            self._fork_worker()
            self.callback(self._kill)
        else:
            self.enter_context(embedded_worker(app.binding))

    def _replace(self, setting: str, value: object) -> None:
        self.callback(setattr, self.app.registry, setting, getattr(self.app.registry, setting))
        setattr(self.app.registry, setting, value)

    def pending(self, run: Run[Any]) -> list[Call]:
        """Wait until the run can go no further without a person, and return the calls that need one."""

        def pending() -> list[Call] | None:
            if not (status := run.status).moves_by_itself:
                raise AssertionError(f"Run {run.id} is {status}, and no call is pending. {run.reason or ''}")
            return run.pending() if status == "waiting" else None

        return wait_until(pending, "a pending call")

    def skip_sleep(self, run: Run[Any]) -> None:
        """Wait until the run or a sub-agent sleeps, and wake it."""
        asleep = wait_until(
            lambda: engine_loop.wait(self.app.store.approvals.pending(run.id, ("sleep",))), "a sleep"
        )
        for call in asleep:
            run.complete(call.id, WAKING, by="test")

    def kill_worker(self, when: Callable[[], object] = lambda: True) -> None:
        """Wait for `when`, kill the worker with SIGKILL, and start another."""
        if not self._pid:
            raise RuntimeError("This worker runs inside the test. Ask for one with killable=True.")
        wait_until(when, "the moment to kill the worker")
        self._kill()
        self._fork_worker()

    def _fork_worker(self) -> None:
        parent = os.getpid()
        binding = self.app.binding
        binding.handlers.describe([binding.turn_queue])  # Imports the SDK once, before forks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = os.fork()  # A fork has the test's own functions and patches.
        if not self._pid:
            try:
                with embedded_worker(self.app.binding):
                    while os.getppid() == parent:
                        time.sleep(0.2)
            finally:
                os._exit(1)

    def _kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
