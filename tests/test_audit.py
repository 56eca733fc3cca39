"""`celeriac doctor --deep` finds each kind of derived figure that is wrong, and `--mend` puts it right."""

import json

import pytest

from celeriac.testing import batch, call
from support.fleet import PATIENCE, Fleet, differences, pending, reaches, unique, until

PREFIX = "celeriac:{shop}:"


def edit(redis, key, field, **changes):
    doc = json.loads(redis.hget(PREFIX + key, field)) | changes
    redis.hset(
        PREFIX + key, field, json.dumps({name: value for name, value in doc.items() if value is not None})
    )


# Each takes Redis, the run's id and its round's, and is found by a message with these words.
DAMAGE = {
    "open is 9": lambda r, run, at: edit(r, f"round:{at}", "round", open=9),
    "counts is": lambda r, run, at: edit(r, f"round:{at}", "round", counts={"sleep": 5}),
    "windows is": lambda r, run, at: edit(
        r, f"round:{at}", "round", windows={"shop.tools": {"size": 32, "out": 32, "behind": 0}}
    ),
    "nothing will send": lambda r, run, at: edit(r, f"round:{at}", "round", armed=None),
    "taken:two_at_once lacks": lambda r, run, at: r.delete(PREFIX + "taken:two_at_once"),
    "taken:two_at_once holds ghost:1": lambda r, run, at: r.zadd(
        PREFIX + "taken:two_at_once", {"ghost:1": 0}
    ),
    "line:limit:two_at_once lacks": lambda r, run, at: r.delete(PREFIX + "line:limit:two_at_once"),
    "timers lacks": lambda r, run, at: r.zrem(PREFIX + "timers", f"jobs|{at}-4"),
    "sent:shop.gpu holds": lambda r, run, at: r.zadd(PREFIX + "sent:shop.gpu", {f"{at}-3": 9e12}),
    "index:*:running lacks": lambda r, run, at: r.zrem(PREFIX + "index:*:running", run),
    "index:clerk:done holds": lambda r, run, at: r.zadd(PREFIX + "index:clerk:done", {run: 1}),
    "ended holds": lambda r, run, at: r.zadd(PREFIX + "ended", {run: 1}),
    "should be running*": lambda r, run, at: edit(r, f"run:{run}", "run", asks=None),
    "reserved:": lambda r, run, at: r.zadd(PREFIX + f"reserved:{run}", {f"{at}-0": 0}),
    "live:": lambda r, run, at: r.delete(PREFIX + f"live:{run}"),
    "is counted as": lambda r, run, at: edit(r, f"round:{at}", "5", counted=None),
    "log:nobody belongs to nothing": lambda r, run, at: r.rpush(PREFIX + "log:nobody", "{}"),
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("audit")) as fleet:
        fleet.worker()
        yield fleet


def start_in_every_state(fleet):
    gate = unique()
    calls = [call("two_at_once", tag=gate, gate=gate)] * 3 + [
        call("gated", tag="g"),
        call("sleep", seconds=999),
    ]
    run = fleet.start(
        batch(*calls, call("helper", prompt=fleet.script(call("gated", tag="g"), "Helped."))), "Done."
    )
    pending(run, 2)
    until(lambda: [made.state for made in run.calls()] == ["running"] * 2 + ["held"] + ["waiting"] * 3)
    return run, gate


def finish(fleet, run, gate):
    fleet.open(gate)
    for waiting in run.pending():
        run.approve(waiting.id)
    run.complete(run.calls()[4].id, "Woken.")
    assert fleet.finish(run).outputs == [gate] * 3 + ["g", "Woken.", "Helped."]


@pytest.mark.parametrize("words", DAMAGE)
def test_it_is_found_and_mended_and_the_run_goes_on(fleet, words):
    run, gate = start_in_every_state(fleet)
    assert differences("shop", fleet.url) == []
    DAMAGE[words](fleet.redis.client, run.id, fleet.doc(run).round)
    assert words in "\n".join(differences("shop", fleet.url))
    assert differences("shop", fleet.url, mend=True) == []
    finish(fleet, run, gate)


def test_doctor_reports_and_mends_only_when_asked(fleet):
    run, gate = start_in_every_state(fleet)
    assert "agrees with them" in fleet.cli("doctor", "--deep")
    DAMAGE["open is 9"](fleet.redis.client, run.id, fleet.doc(run).round)
    assert "open is 9" not in fleet.cli("doctor")
    for _ in range(2):
        assert "--deep --mend" in fleet.cli("doctor", "--deep", code=1)
    assert "Mended: round" in fleet.cli("doctor", "--deep", "--mend")
    finish(fleet, run, gate)


def test_a_field_that_is_not_declared_is_reported(own):
    run = own.start("Never taken.")
    edit(own.redis.client, f"run:{run.id}", "run", misspelt=1)
    assert "'misspelt', which is not declared" in differences("shop", own.url)[0]
    edit(own.redis.client, f"run:{run.id}", "run", misspelt=None)


def test_beside_a_busy_fleet_it_finds_nothing_and_mending_harms_nothing(fleet):
    helped = fleet.script(call("keyed", tag="k"), "Helped.")
    calls = batch(*[call("echo")] * 40, call("two_at_once", tag="t"), call("helper", prompt=helped))
    runs = [fleet.start(*[calls] * 4, "Done.") for _ in range(20)]
    audits = 0
    while audits < 2 or any(run.status != "done" for run in runs):
        assert differences("shop", fleet.url, mend=audits % 2) == []
        audits += 1
    assert {made.failure for run in runs for made in run.calls()} == {None}


def test_a_run_that_has_lost_its_round_fails_alone_frees_its_limits_and_can_be_pruned(own):
    own.worker("-Q", "turns")
    damaged = own.start(
        batch(*[call("two_at_once", tag="a")] * 3, call("sleep", seconds=1), call("on_gpu", tag="g"))
    )
    until(lambda: len(calls := damaged.calls()) == 5 and calls[3].why == "sleep")
    own.redis.client.delete(PREFIX + f"round:{own.doc(damaged).round}")
    own.redis.client.delete("shop.tools")
    healthy = own.start(call("two_at_once", tag="b"), "Done.")
    worker = own.worker()
    assert healthy.result(PATIENCE) == "Done."
    reaches(damaged, "failed")
    assert "data is missing" in damaged.reason and "failed in Redis" not in worker.log
    assert own.app.prune(status="failed") == 1
    assert differences("shop", own.url, mend=True) == []


def test_mending_takes_nothing_from_a_run_that_cannot_be_read(own):
    run, redis = own.start("Never taken."), own.redis.client
    edit(redis, f"run:{run.id}", "run", created="then")
    before = set(redis.keys())
    assert "cannot be read" in differences("shop", own.url, mend=True)[0]
    assert before <= set(redis.keys())
    edit(redis, f"run:{run.id}", "run", created=1)
