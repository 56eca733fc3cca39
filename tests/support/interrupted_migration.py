"""Migrates in processes that each die a write later than the last, until one finishes. Prints how many
died."""

import itertools
import json
import os
import signal

import redis

from celeriac import Celeriac
from celeriac_workers.engine import client


def migrate(writes):
    real = client.OpClient.run

    async def run(self, connection, ops):
        nonlocal writes
        answers = await real(self, connection, ops)
        writes -= not ops[0].name.startswith(("read.", "arrive."))
        if not writes:
            os.kill(os.getpid(), signal.SIGKILL)
        return answers

    client.OpClient.run, client.BATCH_OPS = run, 1
    Celeriac("shop").runs()


if __name__ == "__main__":
    server = redis.Redis.from_url(os.environ["CELERIAC_URL"])
    for writes in itertools.count(1):
        if not os.fork():
            migrate(writes)
            os._exit(0)
        if not os.WIFSIGNALED(status := os.wait()[1]):
            print(writes - 1)
            raise SystemExit(os.waitstatus_to_exitcode(status))
        if lease := server.hget("celeriac:shop:meta", "migration"):  # Instead of waiting for it to lapse.
            server.hset("celeriac:shop:meta", "migration", json.dumps(json.loads(lease) | {"ends": 0}))
