"""A round is a Celery chord, in ways that a test can tell."""

import json

import celery
import pytest

from celeriac import RunFailed
from celeriac.testing import batch, call
from celeriac_workers.celery.backend import RoundBackend
from support import shop
from support.fleet import PATIENCE, POOLS, task_events, until


def test_celerys_own_chord_has_the_backend_open_the_round(celeriac_harness, monkeypatch):
    seen = []

    def spy(owner, method, describe):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, **k: seen.append(describe(*a)) or real(*a, **k))

    spy(celery.chord, "run", lambda chord, header, *_: (type(chord), type(header), len(header.tasks)))
    spy(RoundBackend, "apply_chord", lambda _, header, body: (header[0], body.task, body.id))
    made = shop.make()
    celeriac_harness(made.app, [batch(call("whoami"), call("whoami")), "Done."])
    run = made.clerk.start("Go.")
    run.result(PATIENCE)
    group = run.calls()[0].output["group"]
    assert seen == [(celery.chord, celery.group, 2), (group, "celeriac.shop.turn", f"{group}-body")]


@pytest.mark.parametrize("pool", POOLS)
def test_the_last_outcome_sends_the_body_that_the_members_carry(own, pool):
    turns, redis = own.worker("-Q", "turns"), own.redis.client
    run = own.start(batch(call("echo", value=1), call("fail")), "Done.")
    until(lambda: redis.llen("shop.tools") == 2)
    turns.kill()
    for at, raw in enumerate(redis.lrange("shop.tools", 0, -1)):
        message = json.loads(raw)
        args, kwargs, canvas = json.loads(message["body"])
        canvas["chord"]["options"]["queue"] = "shop.elsewhere"
        redis.lset("shop.tools", at, json.dumps(message | {"body": json.dumps([args, kwargs, canvas])}))
    own.worker("-Q", "tools", *POOLS[pool])
    [body] = until(lambda: redis.lrange("shop.elsewhere", 0, -1))
    assert json.loads(body)["headers"]["parent_id"] in [made.id for made in run.calls()]
    own.worker("-Q", "elsewhere", *POOLS[pool])
    assert own.finish(run).outputs == [1, "KeyError: 'boom'"]


@pytest.mark.parametrize("pool", POOLS)
def test_without_the_hook_no_outcome_arrives(own, pool):
    own.mutate("chord_hook")
    worker = own.worker("-l", "info", *POOLS[pool])
    run = own.start(call("write", tag="w"), "Done.")
    until(lambda: "write[" in worker.log and "'3 bytes'" in worker.log)
    assert own.start("A turn needs no hook.").result(PATIENCE)
    assert run.calls()[0].output is None


def test_without_apply_chord_no_call_goes_out(own):
    own.mutate("apply_chord")
    own.worker()
    run = own.start(call("write", tag="w"), "Done.")
    with pytest.raises(RunFailed):
        run.result(PATIENCE)
    assert own.ledger == run.calls() == []


@pytest.mark.parametrize("pool", ["ours", "prefork"])
def test_root_and_parent_give_a_runs_lineage(own, pool):
    own.worker(*POOLS[pool])
    with task_events(own.app) as (_, state):
        helped = own.script(call("echo"), "Helped.")
        run = own.start(call("read", tag="r"), call("helper", prompt=helped), "Done.")
        own.finish(run)
        ended = ["RETRY", *["SUCCESS"] * 7]  # The call that starts a sub-agent waits for it.
        until(lambda: sorted(task.state for task in list(state.tasks.values())) == ended)

    def ancestry(task):
        return [*(ancestry(state.tasks[task.parent_id]) if task.parent_id else ()), task.name]

    tasks = list(state.tasks.values())
    [root] = {task.root_id for task in tasks}
    assert ancestry(state.tasks[root]) == ["clerk.turn"]
    to_the_call = ["clerk.turn", "read", "clerk.turn", "helper"]
    leaves = [ancestry(task) for task in tasks if task.id not in [other.parent_id for other in tasks]]
    assert sorted(leaves) == [
        [*to_the_call, "clerk.turn"],
        [*to_the_call, "helper.turn", "echo", "helper.turn"],
    ]
