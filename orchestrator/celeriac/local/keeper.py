"""A small process that runs the private Redis for as long as anyone uses it. See `redis.py`."""

import fcntl
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path


def keep(server: str, folder: Path) -> None:
    # A socket's path is limited to about 100 bytes, so it cannot live in the project's folder.
    with tempfile.TemporaryDirectory(prefix="celeriac-") as private, open(folder / "users") as users:
        path = os.path.join(private, "redis")
        settings = {"port": "0", "unixsocket": path, "unixsocketperm": "700", "dir": str(folder), "save": ""}
        settings |= {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
        settings["aof-use-rdb-preamble"] = "no"  # Redis and Valkey cannot read each other's snapshots.
        (folder / "socket").write_text(path)
        redis = subprocess.Popen(
            [server, *(part for name, value in settings.items() for part in (f"--{name}", value))]
        )

        def stop_when_unused() -> None:
            fcntl.flock(users, fcntl.LOCK_EX)
            redis.terminate()

        threading.Thread(target=stop_when_unused, daemon=True).start()
        redis.wait()


if __name__ == "__main__":
    keep(sys.argv[1], Path(sys.argv[2]))
