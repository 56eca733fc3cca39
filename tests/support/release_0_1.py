"""The code of release 0.1, from git, as a worker and as a caller that stays connected."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

from support.servers import ROOT

COMMIT = "772df76"
CALLER = """
import json, sys, msgspec
from support import shop
made = shop.make()
app = made.app

def everything(run):
    seen = {"info": run.info(), "messages": run.messages(), "calls": run.calls()}
    seen["events"] = list(run.events(follow=False))
    return seen | {"children": [child.id for child in run.children()]}

for line in sys.stdin:
    try:
        answer = {"value": eval(line)}
    except Exception as error:
        answer = {"error": repr(error)}
    print(json.dumps(msgspec.to_builtins(answer, enc_hook=repr)), flush=True)
"""


def check_out(folder):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": ":".join(str(folder / part) for part in ("orchestrator", "workers", "tests"))}


class OldRelease:
    def __init__(self, fleet, env):
        self._fleet, self._env = fleet, env
        self._caller = subprocess.Popen(
            [sys.executable, "-c", CALLER],
            env=fleet.env | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        fleet.callback(self._caller.communicate)

    def __call__(self, expression):
        """Its value in 0.1's caller. Raises what it raised there, as text."""
        print(expression, file=self._caller.stdin, flush=True)
        answer = json.loads(self._caller.stdout.readline())
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["value"]

    def start(self, run_id, *replies, agent="clerk", **options):
        self(f"made.{agent}.start({self._fleet.script(*replies)!r}, id={run_id!r}, **{options!r})")

    def worker(self, *flags):
        worker = self._fleet.worker(*flags, env=self._env, wait=False)
        holders = "celeriac:shop:holders"
        worker.wait_for(lambda: worker.name in str(self._fleet.redis.client.hvals(holders)), "0.1's worker")
        return worker
