"""Who goes first, and how the model's limits are shared."""

import pytest

from celeriac import Celeriac, DefinitionError
from celeriac.testing import Reply, batch, call
from celeriac.testing.buckets import Buckets
from support.fleet import PATIENCE, until


def starts(fleet):
    return [entry.split()[1] for entry in fleet.ledger if entry.startswith("start")]


@pytest.mark.parametrize("pool", [(), ("-P", "threads")], ids=str)
def test_a_higher_priority_passes_calls_that_are_in_the_queue_already(own, pool):
    own.worker("-Q", "turns")
    runs = []
    for name, priority, count in (("low", 0, 50), ("least", -1, 3), ("mid", 1, 12), ("high", 5, 3)):
        runs.append(own.start(batch(*[call("write", tag=name)] * count), "Done.", priority=priority))
        until(runs[-1].calls)
    own.audit()
    own.worker("-Q", "tools", "-c", "1", *pool)
    assert [run.result(PATIENCE) for run in runs] == ["Done."] * 4
    assert starts(own) == ["high"] * 3 + ["mid"] * 12 + ["low"] * 50 + ["least"] * 3


def test_a_job_that_stands_alone_calls_back_no_message_of_a_lower_priority(own):
    runs = [own.start("Done.", priority=-1) for _ in range(5)]
    own.shop.reader.s(own.script("Done.")).delay()
    assert own.redis.client.llen("shop.turns") == 6
    own.worker()
    assert {run.result(PATIENCE) for run in runs} == {"Done."}


def test_tenants_take_turns_in_a_queue_and_at_a_limit(own):
    turns = own.worker("-Q", "turns")
    for tool in ("write", "two_at_once"):
        runs = [
            own.start(call(tool, tag=f"{tool}-{t}"), "Done.", tenant=t) for t in ["big"] * 60 + ["small"] * 5
        ]
        until(lambda runs=runs: all(run.calls() for run in runs))
        tools = own.worker("-Q", "tools", "-c", "1")
        assert {run.result(PATIENCE) for run in runs} == {"Done."}
        order = [tag for tag in starts(own) if tag.startswith(tool)]
        assert order[:25].count(f"{tool}-small") == 5
        tools.kill()
    assert "failed in Redis" not in turns.log


def test_an_agents_concurrency_rate_and_queue_hold(celeriac_harness):
    app, open_at_once = Celeriac(), []
    app.tool(lambda: 1, name="one")
    narrow = app.agent("narrow", tools=["one"], concurrency=1, queue="own")
    paced = app.agent("paced", rate="4/s")

    def script(transcript):
        open_at_once.append(harness.claude.open_streams)
        return Reply(
            call("one") if transcript.prompt == "Call." and not transcript.turn else "Done.", seconds=0.03
        )

    harness = celeriac_harness(app, script)
    assert {run.result(PATIENCE) for run in [narrow.start("Call.") for _ in range(6)]} == {"Done."}
    assert max(open_at_once) <= 1  # The one that is closing.
    began = paced.start("Go.")
    runs = [began, *(paced.start("Go.") for _ in range(8))]
    assert {run.result(PATIENCE) for run in runs} == {"Done."}
    assert max(run.info().updated for run in runs) - began.info().created >= 2000
    with pytest.raises(DefinitionError, match="both an agent's turns and tools"):
        app.tool(lambda: 2, name="two", queue="own")
    with pytest.raises(DefinitionError, match="Agent 'bad'"):
        app.agent("bad", rate="often")


def test_requests_are_paced_by_the_apis_headers(own):
    own.claude.limits = limits = Buckets({"requests": 1200, "input-tokens": 10**7}, filled=0.005)
    backlog = [own.start("Done.") for _ in range(80)]
    own.add_workers(2)
    assert {run.result(PATIENCE) for run in backlog} == {"Done."}
    assert limits.refused <= 2
