"""Finding a Redis server to run: on PATH, or fetched once from conda-forge."""

import asyncio
import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from celeriac.errors import ConfigError


def find_server() -> str:
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "celeriac"
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            _fetch(home)
            (home / "installed").touch()
    return str(home / "valkey" / "bin" / "valkey-server")


def _fetch(home: Path) -> None:
    if not importlib.util.find_spec("rattler"):
        raise ConfigError(
            "No Redis server is on PATH. Install Redis or Valkey, set CELERIAC_URL to one that runs, or "
            "install Celeriac with its [local] extra, which fetches one."
        )
    print(f"Fetching Valkey from conda-forge into {home}, once...", file=sys.stderr)
    # In a process of its own, so that this one does not keep the installer in memory.
    done = subprocess.run([sys.executable, "-m", __name__, str(home)], capture_output=True, text=True)
    if not (home / "valkey" / "bin" / "valkey-server").exists() or done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"Valkey could not be fetched ({cause}). Install Redis, or set CELERIAC_URL.")


async def _install(home: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=home / "repodata")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["valkey-server>=8"], gateway, virtual_packages=machine)
    await rattler.install(records, home / "valkey", cache_dir=home / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1])))
    os._exit(0)  # The installer's threads can crash an orderly exit.
