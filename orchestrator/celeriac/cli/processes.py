"""Child processes for `demo` and `dev`. They end with this one, however it ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping

_MARK = "CELERIAC_ENDS_WITH_STDIN"
_GRACE = 10


@contextlib.contextmanager
def children() -> Iterator["Children"]:
    started = Children()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield started
    finally:
        for process in started.processes:
            process.terminate()
        deadline = time.monotonic() + _GRACE
        for process in started.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()


class Children:
    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(
        self, *arguments: str, env: Mapping[str, str], output: int | None = None
    ) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "celeriac", *arguments]
        env = {**os.environ, **env, _MARK: "1"}
        # In its own session, so that Ctrl-C reaches it once, from here.
        self.processes.append(
            subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        )
        return self.processes[-1]


def end_with_parent() -> None:
    """In a child: the pipe on stdin closes when the parent dies."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE / 4)
        os.killpg(0, signal.SIGKILL)

    if os.environ.pop(_MARK, None):
        threading.Thread(target=watch, daemon=True).start()
