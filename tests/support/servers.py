"""Real servers and worker processes for tests."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import redis

from celeriac.local.binary import find_server
from celeriac.testing.waiting import wait_until

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--save", "")


def free_port():
    """Below the range that the kernel hands to clients, and in a slice of this process's own."""
    first = 12000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16 * 1000
    while True:
        free_port.count = getattr(free_port, "count", os.getpid()) + 1
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", first + free_port.count % 1000))
            return probe.getsockname()[1]


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def clean_env(**extra):
    """The environment of a child, with nothing that could lead it to a real service."""
    ours = ("ANTHROPIC_", "CELERIAC_", "CELERY_", "FLOWER_", "DJANGO_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    path = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    nowhere = {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1", "ANTHROPIC_CONFIG_DIR": os.devnull}
    return env | nowhere | {"PYTHONPATH": str(TESTS), "PATH": path, "PYTHONUNBUFFERED": "1"} | extra


_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        "anthropic",
        "celery.bin.worker",
        "celery.worker.consumer",
        "celery.apps.worker",
        "celeriac.app",
        "celeriac.cli",
        "support.servers",
    ]
)


def _run_module(arguments, log, env, cwd):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.stdout = sys.__stdout__ = sys.stderr = sys.__stderr__ = open(log, "a", buffering=1)  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    sys.path[:0], sys.argv = [str(cwd), *env["PYTHONPATH"].split(os.pathsep)], arguments
    multiprocessing.set_start_method(None, force=True)
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


class Forked:
    """`python -m` from a process that has done the slow imports, with what tests need of `Popen`."""

    def __init__(self, arguments, log, env, cwd):
        self._process = _forks.Process(target=_run_module, args=(arguments, log, env, cwd))
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate
        wait_until(lambda: self.poll() is not None or os.getsid(self.pid) == self.pid, "the process to begin")

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


class Process:
    """A process group with a log."""

    def __init__(self, command, log, env=None, cwd=None, forked=False):
        self.log_path = Path(log)
        with open(log, "ab") as output:
            self.popen = (
                Forked(list(command[2:]), log, env, cwd)
                if forked
                else subprocess.Popen(
                    [str(part) for part in command],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                    cwd=cwd,
                    start_new_session=True,
                )
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()

    def wait_for(self, condition, what, timeout=60):
        def check():
            assert self.alive, f"It ended while waiting for {what}:\n{self.log}"
            return condition()

        return wait_until(check, what, timeout)


class RedisServer:
    def __init__(self, folder, *settings, host="127.0.0.1", runner=()):
        self.folder, self.host, self.port = Path(folder), host, free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._command = [
            *runner,
            find_server(),
            "--port",
            self.port,
            "--bind",
            host,
            "--dir",
            folder,
            *settings,
        ]
        self.url = f"redis://{host}:{self.port}/0"
        self.client = redis.Redis(host, self.port)
        self.start()

    def start(self):
        log = self.folder / "redis.log"
        log.write_text("")
        self.process = Process(self._command, log)
        self.process.wait_for(lambda: "Ready to accept" in self.process.log, "Redis")

    def kill(self):
        self.process.kill()
