"""A Celery task as a tool behaves as on a stock worker: the same tasks are run both ways and compared."""

import time

import celery
import pydantic

from celeriac import Celeriac
from celeriac.testing import batch, call
from support import tasks
from support.fleet import PATIENCE, until


def test_a_task_sees_the_same_as_a_tool_on_a_worker_and_in_the_fixture(own, celeriac_harness, monkeypatch):
    def seen(where):
        """By attempt, since a stock worker can begin a retry before the attempt that sent it has ended."""
        return {
            way: sorted(
                (entry.split(" ", 2)[1:] for entry in own.ledger if entry.startswith(f"{where}/{way} ")),
                key=lambda noted: noted[0],
            )
            for way in tasks.WAYS
            if way != "hooks_raise" or celery.VERSION >= (5, 7)  # Until then, that failed the task.
        }

    def script(where):
        return [
            batch(*(call("act", way=way, tag=f"{where}/{way}") for way in [*tasks.WAYS, "replaces"])),
            "Done.",
        ]

    own.serve(tasks).worker("-P", "prefork", "-c", "4", stock=True)
    for way in tasks.WAYS:
        own.shop.act.delay(way=way, tag=f"stock/{way}")
    on_a_worker = own.finish(own.start(*script("worker"))).outputs
    until(lambda: sum(entry.startswith("stock") and "postrun" in entry for entry in own.ledger) == 13)
    monkeypatch.setenv("LEDGER", str(own.folder))
    harness = celeriac_harness(own.app, script("fixture"))
    own.shop.clerk.start("Go.").result(PATIENCE)
    assert seen("worker") == seen("stock") == seen("fixture")
    assert on_a_worker == harness.claude.requests[-1].outputs
    assert on_a_worker[:7] == ["plain", "KeyError: 'no'", *tasks.WAYS[2:6], "OSError: away"]
    assert "cannot replace itself" in on_a_worker[-1] and "replacement runs" not in str(own.ledger)


def test_a_retry_keeps_a_secret_argument_and_a_timeout_replaces_the_tasks_limit(celeriac_harness):
    theirs = celery.Celery(set_as_current=False)

    @theirs.task(bind=True, shared=False, time_limit=0.01)
    def fetch(self, token: pydantic.SecretStr, page: int = 1):
        if page == 1:
            raise self.retry(kwargs={"token": token, "page": 2}, countdown=0)
        for _ in range(30):
            time.sleep(0.01)  # Its work, which outlasts the task's own limit.
        return token.get_secret_value()

    app = Celeriac()
    agent = app.agent("a", tools=[app.tool(fetch, timeout=PATIENCE)])
    celeriac_harness(app, [call("fetch", token="sesame"), lambda t: t.results[0]])
    assert agent.start("Go.").result(PATIENCE) == "sesame"
