"""`python -m support.crasher POINT...`: one small app per point, whose first worker dies there.

A point is `before-N` or `after-N`, counting the worker's writes, or `never`.
"""

import os
import signal
import sys

import anthropic  # noqa: F401  Imported once, before the forks.

from celeriac import Celeriac, run_code
from celeriac_workers.celery.pool.embedded import embedded_worker
from celeriac_workers.engine import client
from support.shop import note, task

UPKEEP = (
    "arrive.",
    "accounts.",
    "format1.",
    "beat.",
    "rescue.",
    "read.",
    "status.",
    "broker.depth",
    "broker.broadcast",
)


def die_at(point):
    real, count = client.OpClient.run, 0

    async def run(self, connection, ops):
        nonlocal count
        if ops[0].name.startswith(UPKEEP):
            return await real(self, connection, ops)
        # A fetch writes only if it finds something, so a crash just before it is one after the last write.
        is_fetch = ops[0].name == "fetch.take"
        if not is_fetch:
            check(f"before-{count + 1}")
        answers = await real(self, connection, ops)
        if not is_fetch or answers[0].taken:
            count += 1
            note(f"{point} wrote {ops[0].name}")
            check(f"before-{count}")
            check(f"after-{count}")
        return answers

    def check(reached):
        if reached == point:
            note(f"{point} died")
            os.kill(os.getpid(), signal.SIGKILL)

    client.OpClient.run, client.BATCH_OPS = run, 1


def fork_worker(point, doomed):
    if pid := os.fork():
        return pid
    if doomed:
        die_at(point)
    app = Celeriac(point)
    app.tool(task, name="read", read_only=True)
    app.tool(task, name="write", key="tag", concurrency=1)
    agent = app.agent("lead", tools=["read", "write", run_code, app.agent("helper")])
    with embedded_worker(app.binding):
        agent.start(point, id="run")
        signal.pause()


def keep_alive(fork):
    """A worker for each point on the command line, and another when that one has died."""
    points = {fork(point, doomed=True): point for point in sys.argv[1:]}
    while True:
        fork(points[os.wait()[0]], doomed=False)


if __name__ == "__main__":
    keep_alive(fork_worker)
