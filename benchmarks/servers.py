"""Servers and workers for a measurement, on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from celeriac.local.binary import find_server
from celeriac.testing.waiting import wait_until

ROOT = Path(__file__).parent.parent


APART = bool(os.environ.get("BENCH_APART"))
"""Turns and tools are on two workers, so that no call can stay in the process."""
_SLOW_SYNC = """
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int file) { usleep(2000); return syscall(SYS_fsync, file); }
int fdatasync(int file) { usleep(2000); return syscall(SYS_fdatasync, file); }
"""


@contextlib.contextmanager
def slowed() -> Iterator[None]:
    """For processes that start meanwhile, an fsync takes 2 ms more, and a store is 1 ms away. Needs `cc`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/slow.so"],
            input=_SLOW_SYNC,
            text=True,
            check=True,
        )
        os.environ.update(LD_PRELOAD=f"{folder}/slow.so", BENCH_FAR="1")
        yield


@contextlib.contextmanager
def reached(folder: Path, port: int) -> Iterator[int]:
    """The port by which clients reach a store."""
    if not os.environ.get("BENCH_FAR"):
        yield port
        return
    with python(folder, "benchmarks.distance", front := free_port(), port, port=front):
        yield front


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def process(
    folder: Path, *command: object, port: int = 0, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    with open(folder / "log", "ab") as log:
        child = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, start_new_session=True, **options
        )
    try:
        wait_until(lambda: not port or listening(port), str(command[0]), 60)
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def python(folder: Path, *arguments: object, port: int = 0) -> Any:
    return process(folder, sys.executable, "-m", *arguments, port=port, cwd=ROOT)


@contextlib.contextmanager
def redis(folder: Path, appendfsync: str) -> Iterator[str]:
    port = free_port()
    settings = (
        "--bind",
        "127.0.0.1",
        "--dir",
        folder,
        "--save",
        "",
        "--appendonly",
        "yes",
        "--appendfsync",
        appendfsync,
    )
    with process(folder, find_server(), "--port", port, *settings, port=port), reached(folder, port) as front:
        yield f"redis://127.0.0.1:{front}/0"


@contextlib.contextmanager
def model(folder: Path) -> Iterator[None]:
    port = free_port()
    os.environ.update(ANTHROPIC_BASE_URL=f"http://127.0.0.1:{port}", ANTHROPIC_API_KEY="scripted")
    with python(folder, "benchmarks.work", port, port=port):
        yield


class Postgres(contextlib.ExitStack):
    """In a folder of its own, since it refuses to run as root, and another user must reach that."""

    def __init__(self) -> None:
        super().__init__()
        self._folder, self._port = Path(self.enter_context(tempfile.TemporaryDirectory())), free_port()
        front = self.enter_context(reached(self._folder, self._port))
        self.url = f"postgresql+psycopg://own@127.0.0.1:{front}/postgres"
        self._as: dict[str, Any] = {"cwd": self._folder} | ({"user": "nobody"} if os.getuid() == 0 else {})
        shutil.chown(self._folder, self._as.get("user", os.getuid()))
        command = ["initdb", "-D", "data", "-U", "own", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(command, check=True, capture_output=True, **self._as)
        self.start()

    def start(self) -> None:
        self._running = self.enter_context(contextlib.ExitStack())
        (self._folder / "log").write_text("")
        command = ["postgres", "-D", "data", "-p", self._port, "-h", "127.0.0.1", "-k", "", "-N", 300]
        server = self._running.enter_context(process(self._folder, *command, **self._as))
        self._running.callback(server.wait)
        self._running.callback(server.send_signal, signal.SIGQUIT)  # Its children are in groups of their own.
        wait_until(lambda: "ready to accept" in (self._folder / "log").read_text(), "PostgreSQL")

    def stop(self) -> None:
        self._running.close()


@contextlib.contextmanager
def temporal(folder: Path) -> Iterator[str]:
    port = free_port()
    command = f"temporal server start-dev --headless --ip 127.0.0.1 --port {port} --log-level error".split()
    command += ["--db-filename", str(folder / "db")]
    command += "--sqlite-pragma journal_mode=WAL --sqlite-pragma synchronous=NORMAL".split()
    for setting in (
        "matching.numTaskqueueReadPartitions=1",
        "matching.numTaskqueueWritePartitions=1",
        "history.transferProcessorMaxPollRPS=10000",  # Without it, each turn waits some 200 ms.
        "system.enableEagerWorkflowStart=true",
        "system.enableActivityEagerExecution=true",
    ):
        command += ["--dynamic-config-value", setting]
    with process(folder, *command, port=port), reached(folder, port) as front:
        yield f"127.0.0.1:{front}"


@contextlib.contextmanager
def rabbitmq(folder: Path) -> Iterator[str]:
    # Debian's wrapper on PATH switches to the system's own user and folders.
    server = shutil.which("rabbitmq-server", path=f"/usr/lib/rabbitmq/bin:{os.environ['PATH']}")
    port, epmd = free_port(), free_port()
    (folder / "plugins").write_text("[].")
    settings = {
        "HOME": folder,
        "ERL_EPMD_PORT": epmd,
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODENAME": "own@localhost",
        "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODE_PORT": port,
        "RABBITMQ_DIST_PORT": free_port(),
        "RABBITMQ_MNESIA_BASE": folder,
        "RABBITMQ_LOG_BASE": folder,
        "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
    }
    env = os.environ | {name: str(value) for name, value in settings.items()}
    with process(folder, "epmd", port=epmd, env=env), process(folder, server, port=port, env=env):
        yield f"amqp://guest:guest@127.0.0.1:{port}//"
