"""`history=`, and what a run costs in Redis."""

import itertools
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from celeriac import (
    Celeriac,
    ConfigError,
    Conflict,
    DefinitionError,
    HistoryUnavailable,
    InvalidInput,
    NotFound,
)
from celeriac.testing import Error, Reply, batch, call
from celeriac.web.metrics import RunMetrics
from support import shop
from support.fleet import PATIENCE, pending, reaches, until
from support.web import flower, get


@pytest.fixture(params=["sqlite", "postgres"])
def kept(request, own):
    is_file = request.param == "sqlite"
    return own.keep_history(
        f"sqlite:///{own.folder}/runs.db" if is_file else request.getfixturevalue("postgres").url
    )


def rows(fleet, query):
    with fleet.app.registry.history.database.get().engine.connect() as connection:
        return [tuple(row) for row in connection.execute(sqlalchemy.text(query))]


def leave(fleet, *runs):
    until(lambda: not any(map(fleet.in_redis, runs)))


def memory(fleet, *parts):
    client = fleet.redis.client
    return sum(client.memory_usage(key, samples=0) for part in parts for key in client.keys(f"*}}:{part}:*"))


def all_of(run):
    readers = (run.info, run.result, run.messages, run.calls, run.children, lambda: list(run.events()))
    return [read() for read in readers] + [run.context]


def test_a_run_leaves_redis_and_nothing_else_changes(kept):
    kept.worker()
    calls = batch(call("big", size=500), call("helper", prompt=kept.script("Helped.\0")), call("fail"))
    replies = (Reply(["Words. " * 50, calls], seconds=0.1), "First.", "Second.", "Third.")
    options = {"id": "chat", "tenant": "acme", "labels": {"user": "u1"}, "context": {"k": 1}}
    run = kept.start(*replies, **options)
    run.result(PATIENCE)
    run.send("More.", id="m1")
    assert run.result(PATIENCE) == "Second."
    before, [child] = all_of(run), run.children()
    mapped = kept.shop.reader.map([kept.script("A"), kept.script(Error(400, "invalid_request_error", "No."))])
    reaches(mapped, "failed")
    leave(kept, run, child, mapped)
    left = {key.split(b":")[2] for key in kept.redis.client.keys("celeriac:*")}
    assert not left & {b"log", b"events", b"data", b"specs", b"index", b"ids", b"recorded", b"failed_items"}
    columns = "id, parent_id, agent, status, turns, usd"
    assert rows(kept, f"select {columns} from celeriac_runs where tenant = 'acme' order by started_at") == [
        ("chat", None, "clerk", "done", 4, pytest.approx(before[0].usage.usd)),
        (child.id, "chat", "helper", "done", 1, pytest.approx(child.usage.usd)),
    ]
    assert mapped.children()[0].result() == mapped.result(return_exceptions=True)[0] == "A"
    leave(kept, run)
    with ThreadPoolExecutor(4) as readers:
        assert list(readers.map(all_of, [run] * 4)) == [before] * 4
    saved = run.export()
    leave(kept, run, mapped)

    asked = len(kept.claude.requests)
    with pytest.raises(Conflict, match="exists already"):
        kept.app.import_run(saved)
    with pytest.raises(InvalidInput, match="sub-agent"):
        child.delete()
    with pytest.raises(ConfigError, match="history"):
        shop.make(url=kept.url).clerk.start("Again.", id="chat")
    assert "chat  clerk  done" in kept.cli("show", "ch") and kept.start("No.", **options) == run
    run.send("More.", id="m1")
    assert run.result() == run.fork().result() == "Second." and len(kept.claude.requests) == asked
    kept.scripts[mapped.children()[1].info().prompt] = ["B"]
    mapped.resume()
    run.send("Yet more.")
    assert (run.result(PATIENCE), mapped.result(PATIENCE)) == ("Third.", ["A", "B"])
    leave(kept, run, mapped)

    kept.redis.kill()
    kept.redis.client.close()
    for file in (kept.redis.folder / "appendonlydir").iterdir():
        file.unlink()
    kept.redis.start()
    assert kept.app.run("chat").result() == "Third." and kept.app.count(status="done") == 6


def test_lists_cover_both_places_and_removal_reaches_both(kept):
    kept.worker()
    kept.claude.script = lambda t: call("gated", tag="x") if t.text == "Ask." else "Done."
    chance, app = random.Random(1), kept.app

    def start(count):
        options = (
            {"tenant": chance.choice("ab"), "labels": {"n": chance.choice("xy")}} for _ in range(count)
        )
        runs = [kept.shop.clerk.start("Hi.", **one) for one in options]
        assert [run.result(PATIENCE) for run in runs] == ["Done."] * count
        return runs

    old = start(20)
    leave(kept, *old)
    old[3].send("Ask.")
    pending(old[3])
    old[7].info()
    newest_first = [old[3], *reversed([*old[:3], *old[4:], *start(10)])]
    for _ in range(2):  # While they move, and once they have.
        assert [run for at in range(0, 35, 7) for run in app.runs(limit=7, offset=at)] == newest_first
        assert app.runs(status="done") == newest_first[1:] and app.runs(status="waiting") == [old[3]]
        chosen = [run for run in newest_first if (run.tenant, run.labels) == ("a", {"n": "x"})]
        assert app.runs(tenant="a", labels={"n": "x"}, agent="clerk", since="1h") == chosen
        leave(kept, *newest_first[1:])
    assert (app.count(), app.count(status="done"), app.count(tenant="a", labels={"n": "x"})) == (
        30,
        29,
        len(chosen),
    )

    old[0].delete()
    old[1].info()
    theirs = [run for run in newest_first if run.tenant == "b" and run != old[0]]
    assert app.prune(older_than="1h") == 0 and app.delete(tenant="b") == len(theirs)
    rest = [run for run in newest_first if run not in (*theirs, old[0], old[3])]
    assert app.prune(status="done") == len(rest) and app.runs() == [old[3]] * (old[3] not in theirs)
    old[3].delete()
    for table in ("runs", "labels", "exports"):
        assert rows(kept, f"select * from celeriac_{table}") == []
    assert kept.shop.clerk.start("Hi.", id=old[0].id).result(PATIENCE) == "Done."
    until(lambda: rows(kept, "select id from celeriac_runs") == [(old[0].id,)])


def test_turning_it_on_drains_a_full_redis_and_retention_reaches_both(own):
    worker = own.worker()
    own.claude.script = ["Done."]
    runs = [own.shop.reader.start(f"Hi {n}.") for n in range(150)]
    assert {run.result(PATIENCE) for run in runs} == {"Done."}
    own.redis.client.delete(f"celeriac:{{shop}}:round:{own.doc(damaged := runs.pop(0)).round}")
    worker.kill()
    own.redis.client.config_set("maxmemory", 1_000_000)
    worker = own.keep_history(f"sqlite:///{own.folder}/runs.db").worker()
    leave(own, *runs)
    assert own.app.run(runs[0].id).result() == "Done." and own.app.count() == 150
    assert f"Run {damaged.id} stays in Redis" in worker.log
    worker.kill()
    own.worker(env={"SHOP_RETENTION": "1"})
    until(lambda: own.app.count() == 0)


@pytest.mark.slow
def test_while_the_database_is_away_runs_go_on_and_copies_wait(own, postgres):
    own.keep_history(postgres.url).worker()
    old = own.start(call("echo", value="kept"), "Old.")
    old.result(PATIENCE)
    site, [made] = flower(own), old.calls()
    leave(own, old)
    assert get(f"{site}/call/{made.id}/out?run={old.id}") == (200, "kept")
    leave(own, old)
    postgres.stop()
    new = own.start("New.")
    assert new.result(PATIENCE) == "New."
    for needs_it in (old.result, own.app.runs, lambda: own.start("Hi.", id="named")):
        with pytest.raises(HistoryUnavailable, match=r"history at postgresql.*127\.0\.0\.1"):
            needs_it()
    assert "1 ended runs wait to be copied" in own.cli("doctor", code=1)
    gauges = {metric.name: metric.samples for metric in RunMetrics(own.app).collect()}
    assert (
        gauges["celeriac_history_waiting"][0].value == 1
        and gauges["celeriac_history_lag_seconds"][0].value > 0
    )
    postgres.start()
    leave(own, new)
    assert [run.result() for run in own.app.runs()] == ["New.", "Old."]


@pytest.mark.slow
@pytest.mark.parametrize("race", ["alone", "send", "delete"])
def test_a_crash_or_a_late_copy_at_any_step_loses_and_doubles_nothing(own, postgres, race):
    steps = ["before-copy", "before-read", "after-read", "before-write", "after-copy"]
    points = list(map("-".join, itertools.product(steps, [race], ["dies", "lives"])))
    own.scripts |= {"Lead.": [call("helper", prompt="Help."), "First.", "Second."], "Help.": ["Helped."]}
    own.spawn(
        sys.executable, "-m", "support.interrupted_mover", *points, env={"CELERIAC_HISTORY": postgres.url}
    )

    def check(point):
        app = Celeriac(point, own.url, history=postgres.url)
        run = app.agent("lead", tools=[app.agent("helper")]).start("Lead.", id="run")
        own.noted(f"{point} halted")
        keys = f"celeriac:{{{point}}}:"
        with ThreadPoolExecutor(1) as racer:
            if "send" in point:
                run.send("More.")
                run.result(PATIENCE)
            elif "delete" in point:
                deleting = racer.submit(run.delete)
                # It may have to wait for the mover's transaction.
                until(
                    lambda: (
                        deleting.done() or ("read" in point and not own.redis.client.exists(keys + "run:run"))
                    )
                )
            own.open(point)
        until(lambda: not own.redis.client.keys(keys + "r[uo]*"))
        if "delete" in point:
            with pytest.raises(NotFound):
                app.run("run")
            assert app.count() == 0 and not deleting.exception(), point
        else:
            expected = ("Second.", 6) if "send" in point else ("First.", 4)
            assert (app.count(), run.result(), len(run.messages())) == (2, *expected), point
        app.registry.history.database.get().engine.dispose()
        app.binding.disconnect()

    with ThreadPoolExecutor(len(points)) as all_at_once:
        list(all_at_once.map(check, points))


@pytest.mark.parametrize(
    "options",
    [
        {"history": "runs.db"},
        {"history": "sqlite://"},
        {"history": "mysql://u:sesame@h/d"},
        {"history_after": 5},
    ],
)
def test_a_history_that_cannot_work_is_refused(options):
    with pytest.raises(DefinitionError, match="history") as refusal:
        Celeriac(**options)
    assert "sesame" not in str(refusal.value)


def test_results_arguments_and_streamed_text_are_stored_once_and_read_back_whole(own):
    own.worker()
    chance = random.Random(2)

    def text(size):
        return "".join(chance.choices('abcdefgh é😀"\\\n', k=size))

    values = [text(3000), {"rows": [text(1000) for _ in range(3)]}, [text(3000)]]
    said, thought = text(4000), {"type": "thinking", "thinking": text(500)}
    echoes = [call("echo", value=value) for value in values]
    first = Reply([thought, said, *echoes[:2], batch(*echoes)], seconds=0.5, delta_size=7)
    run = own.start(first, Reply(said, seconds=0.2), agent="reader")
    live = list(run.events())
    assert run.result() == said and sum(event.type == "text" for event in live) > 5
    for reader in (run, run.fork()):
        assert [(made.arguments["value"], made.output) for made in reader.calls()] == [
            (v, v) for v in values[:2] + values
        ]
    assert list(run.events()) == live and all(
        list(run.events(after=n)) == live[n:] for n in range(0, len(live), 3)
    )
    saved = run.export()
    own.app.runs()[0].delete()
    conversation = len(json.dumps(run.messages(), ensure_ascii=False, separators=(",", ":")).encode())
    assert memory(own, "log") < 0.7 * conversation
    assert memory(own, "run", "events", "round", "rounds", "data") < 0.5 * conversation
    run.delete()
    assert list(own.app.import_run(saved).events()) == live
