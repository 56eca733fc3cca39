"""Whatever users' code does, it harms only its own call."""

import os
import re
import resource
import signal
from pathlib import Path

import pytest

from celeriac.testing import batch, call
from support import guests
from support.fleet import PATIENCE, POOLS, until


@pytest.fixture
def own(own):
    return own.serve(guests)


def memory(worker, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1]) * 1024


@pytest.mark.parametrize("slow", ["key", "approval", "validator", "signal"])
def test_a_callback_that_blocks_holds_up_no_other_run(own, slow):
    own.worker(env={"SLOW_SIGNAL": "1" * (slow == "signal")})
    first = {"key": call("slow_key", tag="k"), "approval": call("slow_approval", seconds=0)}.get(slow)
    held = own.start(
        *[first] * bool(first), '{"text": "Done."}', agent="strict" if slow == "validator" else "clerk"
    )
    own.noted(f"start {slow}")
    assert own.answer(call("write", tag="free")).results == ["free"]
    own.open("go")
    assert held.result(PATIENCE)


def test_a_client_factory_that_blocks_holds_up_no_heartbeat(own):
    own.worker(env={"SLOW_CLIENT": "1"})
    run = own.start("Done.")
    own.noted("start client")
    beats = set()
    until(lambda: beats.update(own.redis.client.hvals("celeriac:{shop}:claimants")) or len(beats) > 2)
    own.open("go")
    assert run.result(PATIENCE) == "Done."


@pytest.mark.parametrize("pool", ["ours", "threads"])
def test_when_an_async_tool_blocks_the_others_move_on_and_the_log_names_it(own, pool):
    worker = own.worker(*POOLS[pool])
    begun = own.start(call("look"), "Done.")
    own.noted("look 1")
    blocked = own.start(call("blocker"), "Done.")
    own.noted("start blocker")
    assert own.answer(call("pay")).results == ["paid"]
    assert own.finish(begun).results == [2]
    assert "The tool 'blocker' blocks" in worker.log
    own.open("go")
    assert (own.finish(blocked).results, own.ledger.count("paid")) == (["blocker"], 1)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.slow
def test_child_processes_work_as_in_a_script(own, pool):
    own.worker(*POOLS[pool])
    ways = {"fork": 14, "spawn": 14, "forkserver": 14, "executor": 14, "terminate": -15, "subprocess": -15}
    asked = [*ways, *["fork", "terminate"] * 4]
    assert own.answer(batch(*(call("crunch", how=how) for how in asked))).outputs == [
        ways[how] for how in asked
    ]


def test_a_child_process_does_not_hide_its_workers_death(own):
    doomed = own.worker()
    run = own.start(call("crunch", how="linger"), "Done.")
    until(lambda: own.ledger)
    [claimant] = own.redis.client.hkeys("celeriac:{shop}:claimants")
    os.kill(doomed.pid, signal.SIGKILL)
    until(lambda: not own.redis.client.pubsub_channels(b"*" + claimant))
    os.kill(int(own.ledger[0].split()[1]), 0)
    own.worker()
    assert "unknown" in own.finish(run).results[0]


def test_a_worker_that_runs_out_of_threads_recovers(own):
    worker = own.worker(env={"MALLOC_ARENA_MAX": "1"})
    own.answer(call("write", tag="first"))
    resource.prlimit(
        worker.pid, resource.RLIMIT_AS, (memory(worker, "VmSize") + 100_000_000, resource.RLIM_INFINITY)
    )
    run = own.start(batch(*(call("write", tag="w", gate="go") for _ in range(60))), "Done.")
    until(lambda: "No thread could be started" in worker.log)
    resource.prlimit(worker.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    until(lambda: own.ledger.count("start w") == 60)
    own.open("go")
    assert own.finish(run).outputs == ["w"] * 60


@pytest.mark.parametrize("pool", POOLS)
def test_each_call_has_context_variables_of_its_own(own, pool):
    own.worker(*POOLS[pool], "-c", "1")
    calls = [call(tool, name=str(number)) for number in range(3) for tool in ("leak", "leak_async")]
    assert own.answer(batch(*calls)).outputs == [None] * 6


def test_a_flood_of_progress_is_coalesced_and_ends_with_the_last(own):
    own.worker()
    run = own.start(call("rows", count=1_000_000), "Done.")
    shown = [event.message for event in run.events() if event.type == "call_progress"]
    assert shown[:2] + shown[-1:] == ["row 1", "row 2", "row 1000000"] and len(shown) < 500


def test_an_endless_result_is_refused_in_bounded_memory(own):
    worker = own.worker()
    for kind in ("numbers", "objects"):
        assert "return less" in own.answer(call("endless", kind=kind)).results[0]
    assert memory(worker, "VmHWM") < 400_000_000


@pytest.mark.parametrize("tool", ["ask", "ask_async"])
def test_tools_that_wait_for_runs_lend_their_slots(own, tool):
    own.worker("-c", "2")
    inner = own.script(call("write", tag="w"), "Inner.")
    assert own.answer(batch(*[call(tool, prompt=inner)] * 50)).outputs == ["Inner."] * 50


def test_on_a_stock_pool_they_are_refused_with_the_remedy_once_they_fill_it(own):
    own.worker("-P", "threads", "-c", "2")
    inner = own.script(call("write", tag="w"), "Inner.")
    assert own.answer(call("ask", prompt=inner)).results == ["Inner."]
    outputs = own.answer(batch(*[call("ask", prompt=inner)] * 8)).outputs
    assert "Put that agent in `tools=`" in outputs[0] and len(outputs) == 8
