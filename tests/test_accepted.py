"""What was accepted is kept: starts, notices and the user's own tasks, through the loss of any worker."""

import json
import signal
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery

from celeriac import Conflict
from celeriac.testing import call
from support import shop
from support.fleet import PATIENCE, POOLS, until


@pytest.mark.parametrize("pool", POOLS)
def test_no_queued_start_is_lost_with_a_killed_worker(own, pool):
    prompt = own.script("Done.")
    sent = {own.shop.reader.s(prompt).delay().id for _ in range(150)}
    doomed = own.worker(*POOLS[pool], wait=False)
    until(own.app.runs)
    doomed.kill()
    own.worker()
    until(lambda: {run.id for run in own.app.runs(status="done", limit=999)} == sent)


def test_nor_is_any_task_that_our_pool_has_taken_whoever_sent_it(own):
    with Celery(broker=own.url, set_as_current=False) as stranger:
        for number in range(200):
            stranger.send_task("chore", [f"t{number}", "go"], queue="shop.tools")
        stranger.send_task("chore", ["later"], queue="shop.tools", countdown=2)
    doomed = own.worker()
    own.noted("start t0")
    doomed.kill()
    own.open("go")
    own.worker()
    own.noted("end later", *(f"end t{number}" for number in range(200)))
    until(lambda: not own.redis.client.keys("celeriac:{shop}:kept:*"))


def test_a_task_with_early_acks_is_not_run_again(own):
    doomed = own.worker()
    for name in ("early", "chore"):
        own.app.celery.send_task(name, [name, "go"])
    own.noted("start early", "start chore")
    until(lambda: len(own.redis.client.keys("celeriac:{shop}:kept:*")) == 1)
    doomed.kill()
    own.open("go")
    own.worker()
    own.noted("end chore")
    assert own.ledger.count("start early") == 1


def test_a_task_that_keeps_going_down_with_its_worker_comes_back_ever_later(own):
    own.app.celery.send_task("chore", ["t", "never"])
    for count in (1, 2, 3):
        doomed = own.worker()
        until(lambda count=count: own.ledger.count("start t") == count)
        until(
            lambda: [
                key for key in own.redis.client.keys("*:kept:*") if own.redis.client.hget(key, "started")
            ]
        )
        doomed.kill()
    own.worker()
    until(lambda: b"messages|" in b"".join(own.redis.client.zrange("celeriac:{shop}:timers", 0, -1)))
    assert own.ledger.count("start t") == 3


def test_a_countdown_outlasts_a_lost_connection_and_a_drain(own):
    leaving = own.worker()
    own.app.celery.send_task("chore", ["t"], countdown=4)
    until(lambda: own.redis.client.keys("celeriac:{shop}:kept:*"))
    own.redis.kill()
    own.redis.start()
    own.answer(call("echo"))
    leaving.popen.terminate()
    assert leaving.popen.wait(PATIENCE) == 0
    own.worker()
    own.noted("end t")
    assert own.ledger.count("start t") == 1


def test_a_start_waits_for_a_worker_that_has_the_agent(own, monkeypatch):
    old = own.worker()
    monkeypatch.setenv("SHOP_VERSION", "2")
    newer = shop.make(url=own.url).app
    own.callback(newer.binding.disconnect)
    sent = newer.registry.agents["newcomer"].s(own.script("Done.")).delay()
    until(
        lambda: (
            b"has 'newcomer.start'"
            in b"".join(v for key in own.redis.client.keys("*:round:*") for v in own.redis.client.hvals(key))
        )
    )
    own.worker(env={"SHOP_VERSION": "2"})
    assert until(own.app.runs)[0].id == sent.id and "Error" not in old.log


@pytest.mark.parametrize("pool", ["ours", "prefork"])
def test_a_scheduled_start_is_held_by_no_worker_shows_no_context_and_can_be_revoked(own, pool):
    doomed = own.worker(*POOLS[pool])
    signature = own.shop.clerk.s(own.script("Done."), context={"token": "secret"})
    revoked = signature.apply_async(countdown=999)
    own.app.celery.send_task(
        signature.task, kwargs=signature.kwargs, countdown=999, queue="shop.turns", kwargsrepr="{}"
    )
    scheduled = until(
        lambda: (
            any((found := own.app.celery.control.inspect(limit=1, timeout=5).scheduled() or {}).values())
            and found
        )
    )
    assert "secret" not in json.dumps(scheduled)
    own.app.celery.control.revoke(revoked.id, reply=True, limit=1, timeout=10)
    until(lambda: not own.redis.client.keys("*:round:" + "?" * 24))
    due = datetime.now(UTC) + timedelta(seconds=2)
    kept, expired = signature.apply_async(eta=due), signature.apply_async(countdown=1, expires=0.1)
    doomed.kill()
    own.worker()
    [run] = until(own.app.runs)
    assert run.id == kept.id != expired.id and run.info().created >= due.timestamp() * 1000 - 50


def test_a_notice_outlasts_the_worker_that_was_about_to_run_it(own):
    turns, frozen = own.worker("-Q", "turns"), own.worker("-Q", "tools")
    until(lambda: sum(one["cmd"] == "blmove" for one in own.redis.client.client_list()) == 2)
    frozen.signal(signal.SIGSTOP)
    run = own.start("Done.", agent="noisy")
    until(lambda: own.redis.client.keys("celeriac:{shop}:landing:*:shop.tools"))
    frozen.kill()
    turns.kill()
    own.worker()
    own.noted(f"notice {run.id} done")


def test_the_same_id_for_another_agent_or_context_is_a_conflict(fleet):
    run = fleet.start("Mine.", context={"user": 1, "plan": "a"})
    assert (
        fleet.shop.clerk.start("Again.", id=run.id, context={"plan": "a", "user": 1}).result(PATIENCE)
        == "Mine."
    )
    for agent, context in [
        ("reader", {"user": 1, "plan": "a"}),
        ("clerk", {"user": 2, "plan": "a"}),
        ("clerk", None),
    ]:
        with pytest.raises(Conflict, match="Choose another id"):
            getattr(fleet.shop, agent).start("Yours?", id=run.id, context=context)
