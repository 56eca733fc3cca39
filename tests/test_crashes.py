"""Killed, frozen and drained workers."""

import os
import signal
import sys
from pathlib import Path

import pytest

from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, POOLS, pending, until


def three_kinds():
    return batch(*(call(tool, tag=tool, gate="go") for tool in ("write", "read", "upsert")))


def assert_only_safe_calls_ran_again(own, run):
    own.open("go")
    unsafe, *safe = own.finish(run).outputs
    assert "outcome is unknown" in unsafe and safe == ["read", "upsert"]
    assert [own.ledger.count(f"start {tool}") for tool in ("write", "read", "upsert")] == [1, 2, 2]


@pytest.mark.parametrize("pool", POOLS)
def test_after_a_kill_only_safe_calls_run_again(own, pool):
    doomed = own.worker(*POOLS[pool])
    run = own.start(three_kinds(), "Done.")
    own.noted("start write", "start read", "start upsert")
    doomed.kill()
    own.worker(*POOLS[pool])
    assert_only_safe_calls_ran_again(own, run)


def test_a_killed_prefork_child_is_a_lost_worker(own):
    parent = own.worker(*POOLS["prefork"], stock=True)
    run = own.start(three_kinds(), "Done.")
    own.noted("start write", "start read", "start upsert")
    for child in Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split():
        os.kill(int(child), signal.SIGKILL)
    assert_only_safe_calls_ran_again(own, run)


def test_a_call_that_was_fetched_but_never_started_is_sent_again(own):
    own.worker("-Q", "turns")
    run = own.start(call("write", tag="w"), "Done.")
    assert own.redis.client.brpop("shop.tools", PATIENCE)
    own.worker("-Q", "tools")
    assert own.finish(run).results == ["w"]


def test_doubled_messages_run_nothing_twice(own):
    own.worker("-Q", "turns")
    run = own.start(call("write", tag="w", seconds=0.1), "Done.")
    own.redis.client.lpush(
        "shop.tools", *[own.redis.client.brpop("shop.tools", PATIENCE)[1]] * 5, "not a task"
    )
    own.add_workers(2, "-Q", "tools")
    own.finish(run)
    assert (own.ledger, run.usage.turns) == (["start w", "end w"], 2)


def test_a_long_queue_is_not_flooded_with_copies(own):
    own.worker("-c", "1")
    run = own.start(batch(*(call("write", tag=f"t{n}", gate="go") for n in range(5))), "Done.")
    own.start(call("sleep", seconds=4), "Several sweeps later.").result(PATIENCE)
    assert own.redis.client.llen("shop.tools") == 4
    own.open("go")
    own.finish(run)


def test_an_orchestrator_killed_in_mid_stream_runs_nothing_and_replays_every_block(own):
    doomed = own.worker()
    blocks = [
        {"type": "thinking", "thinking": "Hm."},
        "Text.",
        call("write", tag="a"),
        {"type": "redacted_thinking", "data": "z"},
    ]
    blocks += [{"type": "hologram", "b": 1, "a": 2}, call("write", tag="b", gate="go")]
    run = own.start(lambda t: Reply(blocks, hold=lambda: t.attempt > 1), "Done.")
    until(lambda: any(event.type == "text" for event in run.events(follow=False)))
    doomed.kill()
    assert own.ledger == []
    doomed = own.worker()
    own.noted("end a", "start b")
    until(lambda: run.calls()[0].state == "done")
    doomed.kill()
    own.worker()
    replayed = own.finish(run).messages[1]["content"]
    assert [block["type"] for block in replayed] == [
        "thinking",
        "text",
        "tool_use",
        "redacted_thinking",
        "hologram",
        "tool_use",
    ]
    assert list(replayed[4].items()) == list(blocks[4].items())
    assert own.ledger.count("start a") == 1
    assert "discarded" in [event.type for event in run.events()]


def test_a_run_outlives_its_caller(own):
    code = (
        f"import os; from support import shop; shop.make().clerk.start({own.script('Done.')!r}, id='r'); "
        "os.kill(os.getpid(), 9)"
    )
    assert own.spawn(sys.executable, "-c", code).popen.wait(PATIENCE) == -9
    own.worker()
    assert own.app.run("r").result(PATIENCE) == "Done."


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_cannot_overwrite_when_it_wakes(own):
    frozen = own.worker()
    run = own.start(three_kinds(), "Done.")
    own.noted("start write", "start read", "start upsert")
    frozen.signal(signal.SIGSTOP)
    rescuer = own.worker()
    assert_only_safe_calls_ran_again(own, run)
    before = run.export()
    frozen.signal(signal.SIGCONT)
    own.noted("end write")
    rescuer.kill()
    assert own.start(call("echo"), "It works on.").result(PATIENCE) == "It works on."
    assert run.export() == before


def test_a_worker_that_holds_the_gil_is_not_declared_dead(own):
    own.worker("-Q", "turns")
    own.worker("-Q", "tools")
    assert own.answer(call("hog", seconds=6)).results == ["done"]
    assert own.ledger == ["hog"]


def test_a_poison_call_ends_as_an_error_and_spares_its_neighbours(own):
    own.worker("-Q", "turns")
    run = own.start(
        batch(call("read", tag="a", seconds=1), call("poison"), call("read", tag="b", seconds=1)), "Done."
    )
    worker = own.worker("-Q", "tools", wait=False)

    def supervise():
        nonlocal worker
        worker = worker if worker.alive else own.worker("-Q", "tools", wait=False)
        return run.status == "done"

    until(supervise)
    first, poison, second = own.finish(run).outputs
    assert (first, second, own.ledger.count("poison")) == ("a", "b", 4)
    assert "died" in poison


@pytest.mark.parametrize("pool", POOLS)
def test_sigterm_drains_with_no_loss(own, pool):
    leaving = own.worker(*POOLS[pool], "-c", "2")
    run = own.start(batch(*(call("write", tag=f"t{n}", gate="go") for n in range(4))), "Done.")
    until(lambda: len(own.ledger) == 2)
    leaving.popen.terminate()
    until(lambda: "Warm shutdown" in leaving.log)
    own.open("go")
    assert leaving.popen.wait(PATIENCE) == 0
    own.worker()
    assert own.finish(run).outputs == ["t0", "t1", "t2", "t3"]
    assert len(own.ledger) == 8


@pytest.mark.parametrize("pool", ["ours", "prefork"])
def test_sigquit_hands_calls_back(own, pool):
    leaving = own.worker(*POOLS[pool])
    run = own.start(three_kinds(), "Done.")
    own.noted("start write", "start read", "start upsert")
    leaving.popen.send_signal(signal.SIGQUIT)
    leaving.popen.wait(PATIENCE)
    own.worker()
    assert_only_safe_calls_ran_again(own, run)


def test_a_timeout_stops_the_code_on_prefork(own):
    own.worker("-P", "prefork", "-c", "1")
    assert "timed out" in own.answer(call("slow_write", tag="w", gate="never")).results[0]


def test_a_lost_call_can_wait_for_a_person(own):
    doomed = own.worker()
    run = own.start(batch(*(call("ask", tag=tag, gate="go") for tag in "abc")), "Done.")
    own.noted("start a", "start b", "start c")
    doomed.kill()
    own.worker()
    a, b, c = pending(run, 3)
    own.open("go")
    run.approve(a.id)
    run.complete(b.id, {"checked": True})
    run.deny(c.id)
    again, supplied, dropped = own.finish(run).outputs
    assert (again, supplied, "unknown" in dropped) == ("a", {"checked": True}, True)
    assert [own.ledger.count(f"start {tag}") for tag in "abc"] == [2, 1, 1]
