"""Fork, export, import and prune."""

import json
from pathlib import Path

import pytest

from celeriac import ConfigError, Conflict, InvalidInput, NotFound
from celeriac.testing import Reply, batch, call
from support import shop
from support.fleet import PATIENCE, pending, reaches, unique, until


def test_a_fork_runs_no_past_tool_again_and_keeps_its_references(own):
    own.worker()
    run = own.start(
        call("write", tag="a"),
        lambda t: call("write", tag="b") if t.attempt == 1 else call("read_result", ref="r1-0"),
        "Done.",
    )
    own.finish(run)
    own.restart_everything()
    fork = run.fork(turn=1)
    assert fork.result(PATIENCE) == "Done."
    assert fork.messages()[:3] == run.messages()[:3] and fork.calls()[1].output["text"] == "a"
    assert own.ledger == ["start a", "end a", "start b", "end b"]
    with pytest.raises(InvalidInput, match="turns 0 to 3"):
        run.fork(turn=9)


def test_a_fork_can_ask_something_else(fleet):
    run = fleet.start("First.", lambda t: Reply("", "refusal") if t.text == "Bad." else f"Heard: {t.text}")
    run.result(PATIENCE)
    run.send("Bad.")
    reaches(run, "failed")
    run.send("Left.")
    run.result(PATIENCE)
    fork = run.fork(1, prompt="Right.")
    assert (fork.result(PATIENCE), run.result(), len(fork.messages())) == ("Heard: Right.", "Heard: Left.", 4)


def test_an_export_comes_back_whole_and_goes_on(fleet, own):
    child = fleet.script(call("odd", name="small_png"), "Child.")
    run = fleet.start(
        batch(call("helper", prompt=child), call("big", size=300_000), call("fail")),
        "Done.",
        "More.",
        context={"k": "\u2028"},
    )
    fleet.finish(run)
    exported = run.export()
    assert json.loads(exported.split("\n")[0]) == {"format": "celeriac-run", "version": 2, "runs": 2}
    back = own.app.import_run("\ufeff" + exported.replace("\n", "\r\n\r\n"))
    assert (back.messages(), back.calls(), list(back.events()), back.usage) == (
        run.messages(),
        run.calls(),
        list(run.events()),
        run.usage,
    )
    assert back.children()[0].messages() == run.children()[0].messages()
    with pytest.raises(Conflict):
        own.app.import_run(exported)
    own.scripts = fleet.scripts
    own.worker()
    back.send("And?")
    assert back.result(PATIENCE) == "More."


def test_a_live_run_is_imported_paused(fleet, own):
    run = fleet.start(call("gated", tag=unique()), "Done.")
    reaches(run, "waiting")
    back = own.app.import_run(run.export())
    assert back.status == "paused"
    own.scripts = fleet.scripts
    own.worker()
    back.resume()
    back.approve(pending(back)[0].id)
    assert back.result(PATIENCE) == "Done."


def test_a_damaged_or_newer_export_is_refused_and_stores_nothing(fleet, own):
    run = fleet.start(call("echo"), "Done.")
    fleet.finish(run)
    exported = run.export()
    for bad in [
        "",
        "{}",
        exported[:-50],
        exported.split("\n")[0],
        exported.replace('"version":2', '"version":3'),
    ]:
        with pytest.raises(InvalidInput):
            own.app.import_run(bad)
    assert own.app.runs() == []


def test_an_export_in_format_1_still_opens_and_goes_on(own):
    run = own.app.import_run((Path(__file__).parent / "data" / "format-1.jsonl").read_text())
    assert [(made.name, made.output) for made in run.calls()] == [("echo", "kept"), ("gated", None)]
    own.scripts["Format 1"] = [None, lambda t: str(t.outputs)]
    own.worker()
    run.resume()
    run.approve(pending(run)[0].id)
    assert run.result(PATIENCE) == "['kept', 'g']"


def test_prune_spares_live_runs_and_leaves_no_key_behind(own):
    own.worker()
    calls = [
        call("helper", prompt=own.script("Child.")),
        call("keyed", tag="k"),
        call("two_at_once", tag="t"),
        *[call("echo")] * 100,
    ]
    done = own.start(batch(*calls), "Done.", context={"a": 1})
    live = own.start(batch(call("helper", prompt=own.script("Child.")), call("gated", tag="g")))
    own.finish(done)
    reaches(live, "waiting")
    assert own.app.prune(older_than=3600) == own.app.prune(status="failed") == 0
    with pytest.raises(InvalidInput, match="live"):
        own.app.prune(status="waiting")
    assert own.app.prune(status="done") == 1
    assert live.children()[0].result() == "Child."
    with pytest.raises(NotFound):
        done.info()
    live.cancel()
    assert own.app.prune(older_than=0) == 1
    left = {key.decode().removeprefix("celeriac:{shop}:") for key in own.redis.client.keys("celeriac:{*")}
    of_the_api = {"models", "accounts", "timers"}
    counters = {key for key in left if key.startswith(("hour:", "usage:"))} | of_the_api
    assert left - counters == {"meta", "claimants", "workers", "serves", "landings", "queues"}


def test_retention_prunes_by_itself(own):
    own.worker(env={"SHOP_RETENTION": "0.5"})
    live = own.start(call("gated", tag="g"))
    own.start("Done.")
    until(lambda: own.app.runs() == [live])


@pytest.mark.parametrize("key", ["celeriac:shop:meta", "celeriac:{shop}:meta"])
def test_data_from_a_later_format_is_refused(own, key):
    own.redis.client.hset(key, "server", '{"format": 3}')
    with pytest.raises(ConfigError, match="format 3"):
        shop.make(url=own.url).app.runs()


def test_a_sub_agent_that_ended_during_the_export_still_answers_its_parent(fleet, own):
    run = fleet.start(
        call("helper", prompt=fleet.script(call("gated", tag="g"), "Child.")), lambda t: t.results[0]
    )
    reaches(run, "waiting")
    header, early_parent, _ = run.export().splitlines()
    run.approve(pending(run)[0].id)
    run.result(PATIENCE)
    back = own.app.import_run("\n".join([header, early_parent, run.export().splitlines()[2]]))
    own.scripts = fleet.scripts
    own.worker()
    back.resume()
    assert back.result(PATIENCE) == "Child."
