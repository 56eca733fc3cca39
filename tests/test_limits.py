"""Fleet-wide limits, on two workers."""

import itertools

import pytest

from celeriac import InvalidInput
from celeriac.testing import batch, call
from support import shop
from support.fleet import PATIENCE, pending, reaches, unique, until


def most_at_once(ledger, stem):
    return max(
        itertools.accumulate(1 if entry.startswith("start") else -1 for entry in ledger if stem in entry)
    )


def test_concurrency_holds_across_runs_and_workers(fleet):
    stem = unique()
    runs = [
        fleet.start(
            batch(*(call("two_at_once", tag=f"{stem}{n}", gate=stem, seconds=0.05) for n in range(5))),
            "Done.",
        )
        for _ in "ab"
    ]
    until(lambda: sum(stem in entry for entry in fleet.ledger) >= 2)
    fleet.open(stem)
    for run in runs:
        fleet.finish(run)
    assert most_at_once(fleet.ledger, stem) == 2


def test_a_limit_can_count_per_tenant(fleet):
    stem = unique()
    runs = [
        fleet.start(
            call("per_tenant", tag=f"{stem}{tenant}", gate=stem),
            "Done.",
            agent="landlord",
            context={"tenant": tenant},
        )
        for tenant in ("a", "a", "b")
    ]
    fleet.noted(f"start {stem}a", f"start {stem}b")
    until(lambda: ["per_tenant: at its concurrency or rate limit"] in map(fleet.why, runs))
    fleet.open(stem)
    for run in runs:
        fleet.finish(run)
    assert most_at_once(fleet.ledger, f"{stem}a") == 1


def test_no_second_holds_more_starts_than_the_rate(fleet):
    run = fleet.start(batch(*(call("three_a_second", tag=unique()) for _ in range(8))), "Done.")
    starts = [event.at for event in run.events() if event.type == "call_started"]
    assert len(starts) == 8 and all(
        later - first >= 1000 for first, later in zip(starts, starts[3:], strict=False)
    )


def test_calls_with_one_key_run_one_at_a_time_in_order_and_others_go_ahead(fleet):
    stem = unique()
    tags = [f"k{stem}{n}" for n in range(6)]
    run = fleet.start(
        batch(*(call("keyed", tag=tag, gate=stem) for tag in tags), call("keyed", tag=f"z{stem}")), "Done."
    )
    fleet.noted(f"end z{stem}")
    fleet.open(stem)
    fleet.finish(run)
    assert [entry for entry in fleet.ledger if f"k{stem}" in entry] == [
        f"{w} {tag}" for tag in tags for w in ("start", "end")
    ]


def test_a_limit_is_held_until_timed_out_code_has_really_stopped(fleet):
    stem = unique()
    run = fleet.start(
        batch(call("one_at_once", tag=f"{stem}a", gate=stem), call("one_at_once", tag=f"{stem}b")), "Done."
    )
    until(lambda: [made.state for made in run.calls()] == ["done", "held"])
    fleet.answer(call("nap", seconds=0.2))
    fleet.open(stem)
    fleet.finish(run)
    assert most_at_once(fleet.ledger, stem) == 1


def test_a_call_that_waits_for_a_limit_holds_no_slot_and_limits_outlast_a_restart(own):
    own.worker("-c", "3")
    run = own.start(batch(*(call("two_at_once", tag=f"t{n}", gate="go") for n in range(6))), "Done.")
    own.noted("start t0", "start t1")
    assert own.answer(call("echo", value=1)).results == [1]
    own.restart_everything()
    own.noted("start t2", "start t3")
    assert "start t4" not in own.ledger
    own.open("go")
    assert own.finish(run).outputs[2:] == ["t2", "t3", "t4", "t5"]


def test_a_batch_of_ten_thousand_does_not_starve_a_later_small_run(own):
    own.worker("-c", "4")
    large = own.start(batch(*(call("read", tag="t", seconds=0.02) for _ in range(10_000))))
    own.noted("end t")
    own.start(call("echo"), call("echo"), "Done.").result(PATIENCE)
    large.cancel()
    assert own.ledger.count("end t") < 1000


def test_a_limit_that_has_lapsed_is_forgotten_with_its_timer(own):
    own.worker()
    own.answer(call("three_a_second", tag="t"))
    own.redis.client.zadd("celeriac:{shop}:timers", {"limits|long_gone": 1})
    redis, prefix = own.redis.client, "celeriac:{shop}:"
    until(lambda: not redis.exists(prefix + "limits", prefix + "starts:three_a_second"))
    until(lambda: not list(redis.zscan_iter(prefix + "timers", "limits|*")))
    assert "Redis" not in own.workers[0].log


def test_a_limit_holds_beside_a_hundred_other_runs(own):
    own.worker()
    limited = own.start(batch(*[call("two_at_once", tag="t", seconds=0.01)] * 150), "Done.")
    for run in [limited, *(own.start(*[call("echo")] * 5, "Done.", agent="reader") for _ in range(100))]:
        run.result(PATIENCE)
    assert most_at_once(own.ledger, "t") == 2


@pytest.mark.parametrize("context", [None, {"tenant": None}, {"Tenant": "a"}])
def test_a_run_that_does_not_say_whose_limit_it_counts_under_is_refused(fleet, context):
    for start in (
        fleet.shop.landlord.start,
        fleet.shop.landlord.s,
        fleet.app.agent(unique(), tools=["lodger"]).start,
    ):
        with pytest.raises(InvalidInput, match="per 'tenant'"):
            start("Hello.", context=context)


def test_only_code_that_runs_holds_a_key_against_other_runs_and_a_waiting_call_names_its_holder(own):
    own.worker()
    asking = own.start(batch(call("gated_keyed", tag="k1", gate="go"), call("keyed", tag="k2")), "Done.")
    reaches(asking, "waiting")
    own.answer(call("keyed", tag="k3"))
    saved = asking.export()
    asking.cancel()
    own.app.prune(status="cancelled")
    own.app.import_run(saved)
    own.answer(call("keyed", tag="k4"))
    asking.resume()
    asking.approve(holder := pending(asking)[0].id)
    own.noted("start k1")
    behind = own.start(call("keyed", tag="k5"), "Done.")
    until(lambda: f"held by call {holder} (gated_keyed) of run {asking.id}" in (behind.reason or ""))
    own.open("go")
    own.finish(behind), own.finish(asking)
    assert [entry[-2:] for entry in own.ledger[::2]] == ["k3", "k4", "k1", "k5", "k2"]


def keyed_sub_agent(fleet, key, *replies):
    fleet.scripts[prompt := unique() + key] = replies
    return call("keyed_helper", prompt=prompt)


def test_a_sub_agent_shares_its_key_with_its_own_calls_and_holds_it_against_others(own):
    own.worker()
    inner = batch(call("keyed", tag="k1", gate="go"), call("keyed", tag="k2"))
    run = own.start(keyed_sub_agent(own, "k", inner, "Helped."), "Done.")
    own.noted("start k1")
    other = own.start(call("keyed", tag="k3"), "Done.")
    until(lambda: "keyed_helper" in (other.reason or ""))
    own.open("go")
    own.finish(run), own.finish(other)
    assert own.ledger == [f"{step} k{n}" for n in (1, 2, 3) for step in ("start", "end")]


def test_sub_agents_that_each_need_the_others_key_end_with_a_clear_error(own):
    own.worker()
    calls = [
        keyed_sub_agent(
            own, mine, call("write", tag=mine, gate="go"), call("keyed", tag=theirs), lambda t: t.results[0]
        )
        for mine, theirs in ("ab", "ba")
    ]
    run = own.start(batch(*calls), "Done.")
    own.noted("start a", "start b")
    own.open("go")
    refused, ran = sorted(own.finish(run).outputs)
    assert "neither could ever go on" in refused and ran in "ab"


def test_a_sub_agents_limit_is_held_until_its_tools_code_has_stopped(own):
    own.worker()
    first = own.start(keyed_sub_agent(own, "k", call("write", tag="w", gate="go")), "Done.")
    own.noted("start w")
    first.cancel()
    second = own.start(keyed_sub_agent(own, "k", "Helped."), "Done.")
    until(lambda: "(write)" in (second.reason or ""))
    own.open("go")
    assert own.finish(second).results == ["Helped."]


def test_a_turn_whose_keys_a_worker_cannot_read_is_left_to_one_that_can(own, monkeypatch):
    own.worker()
    for name, value in (newer := {"SHOP_VERSION": "2", "SHOP_KEYS": "1"}).items():
        monkeypatch.setenv(name, value)
    own.serve(shop)
    run = own.start(batch(call("keyed", tag="a1", seconds=0.2), call("newer_keyed", tag="a2")), "Done.")
    until(lambda: "has the tool 'newer_keyed' yet" in (run.reason or ""))
    assert own.requests(run) == []
    own.worker(env=newer)
    own.finish(run)
    assert own.ledger == ["start a1", "end a1", "start a2", "end a2"]
