"""A Redis that release 0.1's own code has filled opens whole, and its runs go on."""

import json
import sys

import msgspec
import pytest

from celeriac import Budget, ConfigError, Conflict
from celeriac.testing import Error, Reply, batch, call
from support import release_0_1
from support.fleet import PATIENCE, pending, reaches, until

OLD = "celeriac:shop:"


@pytest.fixture(scope="session")
def old_code(tmp_path_factory):
    return release_0_1.check_out(tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(own, old_code):
    return release_0_1.OldRelease(own, old_code)


def states(old, run_id):
    return [made["why"] or made["state"] for made in old(f"app.run({run_id!r}).calls()")]


def fill(own, old):
    """Runs in every state, with 0.1's only worker killed in the middle of them."""
    worker = old.worker("-Q", "turns,tools")
    old.start("lost", call("ask", tag="lost", gate="go"), "Done.")
    own.noted("start lost")
    worker.kill()
    worker = old.worker("-Q", "turns,tools")
    helped, asking = own.script(call("whoami"), "Helped."), own.script(call("gated", tag="below"), "Helped.")
    big = batch(
        call("helper", prompt=helped),
        call("big", size=3_000_000),
        call("odd", name="small_png"),
        call("fail"),
    )
    old.start("done", big, "Done.", "More.", context={"tenant": "a"})
    old.start("failed", lambda t: Reply("", "refusal") if t.attempt == 1 else "Done.")
    old.start("cancelled", call("gated", tag="never"), "Done.")
    old.start("paused", *[call("echo")] * 4, "Done.", agent="thrifty")
    waits = [
        call("gated", tag="a"),
        call("sleep", seconds=9999),
        call("webhook"),
        call("helper", prompt=asking),
    ]
    old.start("waiting", batch(*waits), "Done.", context={"tenant": "a"})
    old.start("streaming", lambda t: Reply(call("read", tag="early"), hold=lambda: t.attempt > 1), "Done.")
    old.start("retrying", lambda t: Error(headers={"retry-after": "9999"}) if t.attempt == 1 else "Done.")
    own.noted("end early")
    until(
        lambda: (
            states(old, "waiting") == ["approval", "sleep", "deferred", "agent"]
            and states(old, "lost") == ["lost"]
        )
    )
    until(lambda: len(old("app.run('waiting').pending()")) == 3 and states(old, "cancelled") == ["approval"])
    until(
        lambda: (
            [old(f"app.run({name!r}).status") for name in ("done", "failed", "paused")]
            == ["done", "failed", "paused"]
        )
    )
    old.start("noisy", call("gated", tag="n"), "Done.", agent="noisy")
    own.noted("notice noisy waiting")
    # Last, because 0.1 can exceed a limit while other runs take turns.
    busy = [call(tool, tag=tool, gate="go") for tool in ("write", "read")]
    held = [call("two_at_once", tag=f"pair{n}", gate="go") for n in range(4)] + [
        call("keyed", tag=f"k{n}", gate="go") for n in range(3)
    ]
    old.start(
        "running",
        batch(*busy, *held, call("three_a_second", tag="r"), *[call("on_gpu", tag="g")] * 40),
        "Done.",
    )
    own.noted("start write", "start read", "start pair0", "start pair1", "start k0")
    until(lambda: states(old, "running")[9] == "done")
    old("app.run('cancelled').cancel(), app.run('waiting').send('Unread.')")
    fork = old("app.run('done').fork().id")
    worker.kill()
    old("app.run('noisy').cancel()")  # Its notice is left unsent.
    old.start("queued", "Done.")
    old(f"made.clerk.s({own.script('Done.')!r}).apply_async(task_id='scheduled').id")
    drifted = '{"admitted": 7, "running": -3, "concurrency": 2}'
    own.redis.client.hset(OLD + "gates", "two_at_once", drifted)
    return fork


def everything(run):
    seen = {
        "info": run.info(),
        "messages": run.messages(),
        "calls": run.calls(),
        "events": list(run.events(follow=False)),
    }
    return json.loads(msgspec.json.encode(seen | {"children": [child.id for child in run.children()]}))


def holds(new, old):
    """All that 0.1 showed is still shown, but for two fields of `info()` that were never documented."""
    if isinstance(old, dict):
        return all(
            holds(new[name], value)
            for name, value in old.items()
            if name not in ("round", "spec", "results_bytes")
        )
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def go_on(own):
    own.worker()
    own.open("go")
    runs = {run.id: run for run in own.app.runs()}
    runs["done"].send("And?")
    runs["cancelled"].send("Go on.")
    runs["failed"].resume()
    runs["paused"].resume(Budget(turns=10))
    runs["lost"].approve(pending(runs["lost"])[0].id)
    for waiting in pending(runs["waiting"], 3):
        runs["waiting"].approve(waiting.id) if waiting.why == "approval" else runs["waiting"].complete(
            waiting.id, 1
        )
    runs["waiting"].complete(runs["waiting"].calls()[1].id, "Woken.")
    assert runs["done"].result(PATIENCE) == "More."
    until(lambda: "scheduled" in [run.id for run in own.app.runs()])
    for name in "lost failed cancelled paused waiting running streaming retrying queued scheduled".split():
        assert own.app.run(name).result(PATIENCE) == "Done."
    assert [made.output for made in runs["waiting"].calls()] == ["a", "Woken.", 1, "Helped."]
    assert json.dumps(runs["waiting"].messages()).count("Unread.") == 1
    failures = {made.arguments["tag"]: made.failure for made in runs["running"].calls() if made.failure}
    assert failures == {"write": "unknown", "pair0": "unknown", "pair1": "unknown"}
    assert [own.ledger.count(f"start {tag}") for tag in ("write", "read", "pair0", "pair3", "r")] == [
        1,
        2,
        1,
        1,
        1,
    ]
    assert [entry for entry in own.ledger if entry.startswith("end k")] == ["end k0", "end k1", "end k2"]
    own.noted("notice noisy cancelled")
    assert {key.decode().removeprefix(OLD) for key in own.redis.client.keys(OLD + "*")} == {
        "meta",
        "holders",
        "timers",
        "specs",
        "ended",
    }


def test_runs_in_every_state_open_whole_and_go_on(own, old):
    fork = fill(own, old)
    before = {name: old(f"everything(app.run({name!r}))") for name in old("[run.id for run in app.runs()]")}
    exported = old("app.run('done').export()")
    own.redis.client.config_set("maxmemory", 1)  # It needs no room.
    assert {run.id for run in own.app.runs()} == set(before) and len(before) == 14
    own.redis.client.config_set("maxmemory", 0)
    for name, seen in before.items():
        now = everything(own.app.run(name))
        assert now["messages"] == seen["messages"] and holds(
            now["events"][: len(seen["events"])], seen["events"]
        )
        assert [made["id"] for made in now["calls"]] == [made["id"] for made in seen["calls"]]
        assert holds(now, seen) or seen["info"]["status"] in ("running", "waiting"), name
    assert fork in before and own.redis.client.hexists("celeriac:{shop}:metrics", "calls|ok|big")
    own.audit()
    go_on(own)

    own.app.prune(older_than=0)
    assert holds(everything(own.app.import_run(exported)), before["done"])


@pytest.mark.slow
def test_it_can_be_killed_after_any_step(own, old):
    fill(own, old)
    until(
        lambda: (
            own.redis.client.time()[0] * 1000 - 4000
            > max(json.loads(h)["beat"] for h in own.redis.client.hvals(OLD + "holders"))
        )
    )
    killer = own.spawn(sys.executable, "-m", "support.interrupted_migration")
    assert killer.popen.wait(150) == 0, killer.log
    assert int(killer.log.split()[-1]) > 20
    go_on(own)


def test_it_waits_for_old_workers_accepts_runs_meanwhile_and_then_shuts_the_old_release_out(own, old):
    leaving = old.worker()
    old.start("old", call("write", tag="w", gate="go"), call("gated", tag="g"), "Done.")
    own.noted("start w")
    coming = own.worker(wait=False)
    new = own.start("Done.", id="new")
    assert own.shop.clerk.start("The same again.", id="old").id == "old"
    with pytest.raises(Conflict):
        own.shop.reader.start("Another's.", id="old")
    old.start("new", "Must not start.")
    with pytest.raises(ConfigError, match=f"0.1 are still running .*{leaving.name}"):
        own.app.runs()
    coming.wait_for(lambda: "Waiting for that" in coming.log, "the new worker to say why it waits")
    own.open("go")
    [asked] = until(lambda: old("app.run('old').pending()"))
    old("globals().update(handle=app.run('old'))")
    leaving.popen.terminate()

    assert new.result(PATIENCE) == "Done."
    for refused in (
        f"handle.deny({asked['id']!r})",
        "handle.cancel()",
        "made.clerk.start('Late.')",
        "app.prune(older_than=0)",
    ):
        with pytest.raises(RuntimeError):
            old(refused)
    with pytest.raises(RuntimeError, match="format 2"):
        old("shop.make().app.runs()")
    run = own.app.run("old")
    reaches(run, "waiting")
    run.approve(asked["id"])
    assert (run.result(PATIENCE), own.ledger.count("start w"), len(own.app.runs())) == ("Done.", 1, 2)


@pytest.mark.slow
def test_history_drains_a_full_redis_of_the_old_release(own, old):
    worker = old.worker()
    calls = batch(call("helper", prompt=own.script("Helped.")), call("big", size=300_000), call("fail"))
    names = [f"old{n}" for n in range(10)]
    for name in names:
        old.start(name, calls, "Done.", "More.")
    old.start("waiting", call("gated", tag="g"), "Done.")
    before = {name: old(f"app.run({name!r}).result(60) and everything(app.run({name!r}))") for name in names}
    [asked] = until(lambda: old("app.run('waiting').pending()"))
    worker.kill()
    own.redis.client.config_set("maxmemory", 1_000_000)
    own.keep_history(f"sqlite:///{own.folder}/runs.db").worker()
    until(lambda: own.redis.client.keys("celeriac:*:run:*") == [b"celeriac:{shop}:run:waiting"])
    own.redis.client.config_set("maxmemory", 0)
    assert own.app.count() == 21
    assert all(holds(everything(own.app.run(name)), seen) for name, seen in before.items())
    own.app.run("old0").send("And?")
    own.app.run("waiting").approve(asked["id"])
    assert [own.app.run(name).result(PATIENCE) for name in ("old0", "waiting")] == ["More.", "Done."]
