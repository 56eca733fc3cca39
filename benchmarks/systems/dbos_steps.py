"""DBOS with tools as steps in one process, which pays for no distribution."""

import functools

from benchmarks.systems import dbos_queue

serve = functools.partial(dbos_queue.serve, queued=False)
