"""A private Redis in `.celeriac/`, shared by every process that uses that folder.

It listens only on a socket in a folder that other users cannot enter. Each user holds a shared
lock on `users`; the keeper stops Redis once it can lock that file alone, so Redis ends with its
last user however that one ends.
"""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from celeriac.errors import ConfigError
from celeriac.local.binary import find_server

FOLDER = ".celeriac"
_START_TIMEOUT = 60


def running_url(folder: Path) -> str | None:
    try:
        path = (folder / "socket").read_text()
        if folder.stat().st_uid != os.getuid():
            return None
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(path)
    except OSError:
        return None
    return f"unix://{path}"


def given_or_private(
    url: str | None, folder: str | os.PathLike[str] = FOLDER
) -> contextlib.AbstractContextManager[str]:
    return contextlib.nullcontext(url) if url else private_redis(Path(folder))


@contextlib.contextmanager
def private_redis(folder: Path) -> Iterator[str]:
    """Yields its URL."""
    folder = folder.resolve()
    if folder.name != FOLDER and any(folder.glob("*")) and not (folder / "starting").exists():
        folder /= FOLDER  # It holds someone's own files, which are not ours to hide.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    (folder / "starting").touch()
    (folder / ".gitignore").write_text("*\n")
    keeper = None
    with open(folder / "users", "w") as users, open(folder / "starting", "w") as starting:
        try:
            fcntl.flock(users, fcntl.LOCK_SH)
            fcntl.flock(starting, fcntl.LOCK_EX)
            if not (url := running_url(folder)):
                keeper, url = _start(folder)
            fcntl.flock(starting, fcntl.LOCK_UN)
            yield url
        finally:
            fcntl.flock(users, fcntl.LOCK_UN)
            # The last to leave waits until Redis has gone.
            if not _in_use(users):
                while running_url(folder) and not _in_use(users):
                    time.sleep(0.005)
                if keeper:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        keeper.wait(2)


def _in_use(users: IO[str]) -> bool:
    """Whether others hold the shared lock. The keeper's exclusive one does not count."""

    def can_lock(mode: int) -> bool:
        try:
            fcntl.flock(users, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(users, fcntl.LOCK_UN)
        return True

    return not can_lock(fcntl.LOCK_EX) and can_lock(fcntl.LOCK_SH) and not can_lock(fcntl.LOCK_EX)


def _start(folder: Path) -> tuple["subprocess.Popen[bytes]", str]:
    command = [
        sys.executable,
        "-I",
        "-S",
        str(Path(__file__).with_name("keeper.py")),
        find_server(),
        str(folder),
    ]
    with open(folder / "redis.log", "wb") as log:
        # In its own session, so that Ctrl-C reaches the workers first and Redis last.
        keeper = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    deadline = time.monotonic() + _START_TIMEOUT
    while not (url := running_url(folder)):
        if keeper.poll() is not None or time.monotonic() > deadline:
            raise ConfigError(f"The private Redis did not start. See {folder / 'redis.log'}.")
        time.sleep(0.005)
    return keeper, url
