"""`python -m support.interrupted_mover POINT...`: one small app per point, whose first mover halts there.

A point is `SIDE-STEP-RACE-FATE`. Once its gate opens, the mover dies or goes on, as FATE says.
"""

import os
import signal
import time

from celeriac import Celeriac
from celeriac.history import mover
from celeriac_workers.celery.pool.embedded import embedded_worker
from support.crasher import keep_alive
from support.shop import is_open, note


def halt_at(point):
    side, step, _, fate = point.split("-")

    def halt(now):
        if now == side and not is_open(point):
            note(f"{point} halted")
            while not is_open(point):
                time.sleep(0.05)
            if fate == "dies":
                os.kill(os.getpid(), signal.SIGKILL)

    def around(real):
        def run(*arguments):
            halt("before")
            result = real(*arguments)
            halt("after")
            return result

        return run

    exported = mover._exported
    if step == "copy":  # From when it is taken, until it is committed and not yet confirmed.
        mover._copy = around(mover._copy)
    elif step == "read":  # From when its transaction holds the version, until it has what it will write.
        mover._exported = lambda *arguments: (run for _ in "1" for run in around(list)(exported(*arguments)))
    else:  # It has read the run, and has not begun to write. A deletion can then be committed first.
        copy = mover._copy

        def late(store, ended, version):
            read = list(exported(store, list(ended)))
            halt("before")
            mover._exported = lambda *_: read
            try:
                return copy(store, ended, version)
            finally:
                mover._exported = exported

        mover._copy = late


def fork_worker(point, doomed):
    if pid := os.fork():
        return pid
    if doomed:
        halt_at(point)
    app = Celeriac(point, history_after=0)
    app.agent("lead", tools=[app.agent("helper")])
    with embedded_worker(app.binding):
        signal.pause()


if __name__ == "__main__":
    keep_alive(fork_worker)
