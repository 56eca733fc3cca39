"""How work spreads over workers, and what Celery's tools see of it."""

import base64
import json
from collections import Counter

import pytest

from celeriac.testing import batch, call
from celeriac_workers.celery import messages
from celeriac_workers.engine.schema import Due, DueJob, Kind
from support import shop
from support.fleet import PATIENCE, task_events, unique, until


def test_a_batch_spreads_over_all_slots_and_full_slots_do_not_hold_up_turns(own):
    workers = own.add_workers(2, "-c", "4")
    run = own.start(batch(*(call("write", tag=f"t{n}", gate="go") for n in range(9))), "Done.")
    until(lambda: len(own.ledger) == 8)
    assert own.start("A turn.").result(PATIENCE) == "A turn."
    assert Counter(made.worker for made in run.calls()) == {workers[0].name: 4, workers[1].name: 4, None: 1}
    own.open("go")
    assert own.finish(run).outputs == [f"t{n}" for n in range(9)]


def test_turns_and_tools_run_apart_and_only_turns_need_the_key(own):
    own.worker("-Q", "turns")
    tools = own.worker("-Q", "tools", env={"ANTHROPIC_API_KEY": None})
    run = own.start(batch(call("whoami"), call("on_gpu", tag="g")), "Done.")
    until(lambda: own.why(run) == ["on_gpu: no worker on queue gpu"])
    gpu = own.worker("-Q", "gpu")
    assert own.finish(run).outputs[0]["has_key"] is False
    assert [made.worker for made in run.calls()] == [tools.name, gpu.name]


def test_apps_with_different_names_never_take_each_others_work(own):
    other = shop.make("other", own.url)
    own.ready(own.worker(env={"SHOP_NAME": "other"}, wait=False), other.app)
    ours = own.start("Ours.", id="same")
    assert other.clerk.start(own.script("Theirs."), id="same").result(PATIENCE) == "Theirs."
    assert (ours.status, own.requests(ours)) == ("running", [])
    other.app.binding.disconnect()


def test_a_rolling_deploy_leaves_a_new_tool_to_the_worker_that_has_it(own, monkeypatch):
    old = own.worker()
    monkeypatch.setenv("SHOP_VERSION", "2")
    newer = shop.make(url=own.url)
    before = own.start(call("write", tag="old", gate="go"), call("echo", value=1), "Done.")
    after = newer.clerk.start(own.script(call("newer", tag="new"), "Done."))
    until(lambda: any("has 'newer'" in reason for reason in own.why(after)))
    own.noted("start old")
    own.worker(env={"SHOP_VERSION": "2"})
    assert after.result(PATIENCE) == "Done."
    old.popen.terminate()
    until(lambda: "Warm shutdown" in old.log)
    own.open("go")
    assert "newer" not in [tool["name"] for tool in own.finish(before).body["tools"]]
    assert (before.calls()[0].output, old.popen.wait(PATIENCE)) == ("old", 0)
    newer.app.binding.disconnect()


@pytest.mark.parametrize("pool", ["ours", "prefork"])
def test_task_events_name_the_tool_and_the_run_and_keep_secrets_out(own, pool):
    worker = own.worker("-l", "info") if pool == "ours" else own.worker("-c", "2", "-l", "info", stock=True)
    with task_events(own.app) as (seen, state):
        calls = batch(
            call("login", user="ann", password="hunter2", spare='{"password": "hunter2"}'),
            call("fail", message="x" * 50 + "error-secret"),
        )
        run = own.start(calls, "Done.", context={"token": "context-secret"})
        own.finish(run)
        until(lambda: sum(task.ready for task in list(state.tasks.values())) == 4)
    tasks = {task.name: task for task in state.tasks.values()}
    assert {name: task.state for name, task in tasks.items()} == {
        "clerk.turn": "SUCCESS",
        "login": "SUCCESS",
        "fail": "FAILURE",
    }
    assert (tasks["login"].args, tasks["login"].kwargs) == ("(user='ann')", repr({"run": run.id}))
    for secret in ("hunter2", "result-secret", "context-secret", "error-secret"):
        assert secret not in json.dumps(seen) + worker.log


def test_our_messages_equal_those_that_celery_writes(own):
    job = DueJob(Kind.CALL, 3, 1, "shop.tools", "echo", "parent", "value=1", 5)
    [signature] = own.app.binding.connections.canvas.signatures(
        Due("0123456789abcdef", "run", "root", "clerk", "shop.turns", [job])
    )
    own.app.celery.signature(signature).apply_async()
    theirs = json.loads(own.redis.client.rpop("shop.tools"))
    ours = json.loads(messages.task_message(signature, theirs["headers"]["origin"]))
    assert json.loads(ours.pop("body")) == json.loads(base64.b64decode(theirs.pop("body")))
    for message in (ours, theirs):
        # Celery also copies every option into the properties, where nothing reads it.
        message["properties"] = {
            key: message["properties"][key]
            for key in ("correlation_id", "delivery_info", "delivery_mode", "priority")
        }
    assert ours == theirs


def test_celerys_remote_control_sees_and_revokes_a_call(fleet):
    tag = unique()
    run = fleet.start(batch(call("attentive", tag=tag), call("echo", value=1)), "Done.")
    fleet.noted(f"start {tag}")
    active = until(
        lambda: [
            t
            for tasks in (fleet.app.celery.control.inspect(limit=2, timeout=10).active() or {}).values()
            for t in tasks
            if tag in t["args"]
        ]
    )
    fleet.app.celery.control.revoke(active[0]["id"], terminate=True)
    revoked, other = fleet.finish(run).outputs
    assert "revoked" in revoked and other == 1
    fleet.noted(f"told {tag}")


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_revoking_a_running_or_queued_call_on_a_stock_pool_gives_it_an_outcome(own, pool):
    own.worker("-P", pool, "-c", "3", "-Q", "turns,tools", stock=True)
    run = own.start(batch(call("write", tag="a", gate="never"), call("on_gpu", tag="b")), "Done.")
    own.noted("start a")
    own.app.celery.control.revoke([made.id for made in run.calls()], terminate=True)
    running, queued = own.finish(run).outputs
    assert "unknown" in running and "never started" in queued
