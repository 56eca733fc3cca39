"""Runs with settings of their own, and many customers on one fleet."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from celeriac import Budget, Celeriac, Conflict, InvalidInput, NotFound, RunPaused
from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, pending, reaches, unique, until


def offered(request):
    return {tool["name"] for tool in request.body["tools"]} - {"batch_tool", "read_result"}


def test_a_run_has_its_own_prompt_tools_model_and_budget_also_when_it_is_scheduled(fleet):
    own = {
        "system": "Be terse.",
        "tools": ["write", "echo"],
        "model": "claude-haiku-4-5",
        "budget": Budget(turns=7),
    }
    prompt = fleet.script(batch(call("write", tag="own"), call("read", tag="no")), "Done.")
    run = fleet.shop.reader.start(prompt, **own)
    later = fleet.shop.reader.s(prompt, tenant=7, **own).delay().id
    for one in (run, until(lambda: [r for r in fleet.app.runs(tenant="7") if r.id == later])[0]):
        one.prompt = prompt
        request = fleet.finish(one)
        assert (offered(request), request.body["model"]) == ({"write", "echo"}, "claude-haiku-4-5")
        assert (request.body["system"][0]["text"], one.info().budget["turns"]) == ("Be terse.", 7)
        assert [(made.output, made.failure) for made in one.calls()] == [("own", None), (None, "invalid")]


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"tools": [print]}, "app.tool"),
        ({"tenant": ""}, "1 to 200"),
        ({"labels": {"a": None}}, "labels="),
        ({"priority": 1.5}, "whole number"),
        ({"temperature": 0}, "no setting"),
        ({"model": "unknown", "budget": Budget(usd=1)}, "prices="),
        ({"messages": [{"role": "system", "content": "Hi."}]}, "system="),
        ({"messages": [{"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]}]}, "tool_result"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(given, remedy):
    with pytest.raises(InvalidInput, match=remedy):
        Celeriac().agent("a").start("Hello.", **given)


def test_a_run_goes_on_from_an_earlier_conversation(fleet):
    first = fleet.start(call("echo", value=1), "One.", lambda t: f"{len(t.messages)} {t.text}")
    first.result(PATIENCE)
    second = fleet.shop.clerk.start("Two?", messages=first.messages(), system="Another prompt.")
    assert second.result(PATIENCE) == "5 Two?" and "Two?" in fleet.cli("show", second.id)
    third = fleet.shop.clerk.start(messages=[*first.messages(), {"role": "user", "content": "Three?"}])
    assert third.result(PATIENCE) == "5 Three?"


def test_sub_agents_forks_and_imports_keep_the_tenant_and_runs_are_found_pruned_and_deleted_by_it(own):
    own.worker()
    app, acme = own.app, {"tenant": "acme", "labels": {"user": "u1"}}
    helped = own.start(
        call("helper", prompt=own.script("Helped.")), "Done.", priority=3, context={"a": 1}, **acme
    )
    helped.result(PATIENCE)
    [child], fork = helped.children(), helped.fork()
    assert [(r.tenant, r.labels, own.doc(r).config.priority) for r in (child, fork)] == [
        ("acme", {"user": "u1"}, 3)
    ] * 2
    assert child.context == {"a": 1}
    inner = own.script(batch(call("gated", tag="g"), call("write", tag="w", gate="never")))
    live = own.start(call("helper", prompt=inner), tenant="acme", labels={"user": "u2"}, id="live")
    other = own.start("Done.", tenant="globex", labels={"user": "u1"})
    other.result(PATIENCE)
    pending(live)
    with pytest.raises(Conflict, match="another tenant"):
        own.start("Done.", tenant="globex", id="live")

    assert (app.runs(**acme), app.runs(**acme, offset=1, limit=1)) == ([fork, child, helped], [child])
    assert app.runs(tenant="acme", agent="clerk")[0] == live
    counts = [
        app.count(tenant="acme"),
        app.count(labels={"user": "u1"}),
        app.count(tenant="acme", status="done"),
    ]
    assert counts == [5, 4, 3]
    assert [app.count(since=since) for since in ("1h", datetime.now(UTC) + timedelta(1), "2001/02/03")] == [
        6,
        0,
        6,
    ]
    assert [
        run["id"] for run in json.loads(own.cli("runs", "--tenant", "globex", "--label", "user=u1", "--json"))
    ] == [other.id]

    assert "given twice" in own.cli("delete", "--label", "user=u1", "--label", "user=u2", "--yes", code=1)
    saved = helped.export()
    assert (app.prune(tenant="acme", older_than="1h"), app.prune(tenant="acme"), app.count()) == (0, 2, 3)
    assert app.import_run(saved) in app.runs(**acme)
    with pytest.raises(InvalidInput, match="Delete the run live"):
        live.children()[0].delete()
    assert "Deleted 2 runs" in own.cli("delete", "--tenant", "acme", "--yes")
    with pytest.raises(NotFound):
        live.info()
    other.delete()
    for kind in ("run", "round", "data", "index", "log", "events", "children", "live", "reserved"):
        assert own.redis.client.keys(f"celeriac:*:{kind}:*") == []


def test_usage_outlives_runs_and_agrees_with_them(own):
    own.worker()
    runs = [
        own.start(call("helper", prompt=own.script("Helped.")), "Done.", tenant=t)
        for t in ("acme", "acme", None)
    ]
    spent = [run.result(PATIENCE) and run.usage for run in runs]
    own.app.prune(status="done")
    report = own.app.usage(tenant="acme")
    assert {(row.agent, row.tenant) for row in report} == {("clerk", "acme"), ("helper", "acme")}
    assert (report.tokens, report.usd) == (
        spent[0].tokens + spent[1].tokens,
        pytest.approx(spent[0].usd + spent[1].usd),
    )
    assert own.app.usage(agent="helper").total.turns == 3 and not own.app.usage(since="2999-01-01")
    assert sum(row["turns"] for row in json.loads(own.cli("usage", "--json"))) == 9 and "acme" in own.cli(
        "usage"
    )


def test_a_tenants_budget_is_never_exceeded_and_its_runs_go_on_when_it_is_raised_or_renewed(own):
    own.add_workers(2)
    own.app.set_budget("acme", Budget(turns=5), per="day")
    runs = [own.start(*[Reply(call("echo"), seconds=0.05)] * 3, "Done.", tenant="acme") for _ in range(4)]

    def all_pause_at(turns):
        until(
            lambda: (
                own.app.usage(tenant="acme").total.turns >= turns
                and {r.status for r in runs} <= {"paused", "done"}
            )
        )
        assert own.app.usage(tenant="acme").total.turns == turns

    all_pause_at(5)
    with pytest.raises(RunPaused, match="turns=5 a day"):
        runs[-1].result(PATIENCE)
    runs[-1].resume()
    assert own.start("Done.", tenant="globex").result(PATIENCE) == "Done."
    own.app.set_budget("acme", Budget(turns=9), per="day")
    all_pause_at(9)
    own.audit()
    tomorrow = {"seen": int(time.time() * 1000) + 86_400_000, "lead": 86_400_000}
    own.redis.client.hset("celeriac:{shop}:meta", "clock", json.dumps(tomorrow))
    until(lambda: {run.status for run in runs} == {"done"})
    assert [row.turns for row in own.app.usage(tenant="acme")] == [9, 7]


@pytest.mark.parametrize("day", ["2028-02-29", "2028-03-01", "2030-12-31", "2100-03-01"])
def test_a_month_begins_on_its_first_day(own, day):
    moment = datetime.fromisoformat(f"{day}T12:00Z")
    own.app.count()
    own.redis.client.hset(
        "celeriac:{shop}:meta", "clock", json.dumps({"seen": int(moment.timestamp() * 1000), "lead": 0})
    )
    own.app.set_budget("acme", Budget(usd=1))
    [stored] = own.redis.client.hvals("celeriac:{shop}:tenants")
    assert json.loads(stored)["month"]["began"] == moment.replace(day=1).timestamp() // 86400


def test_an_upgrade_brings_the_present_prompt_and_tools_and_a_stale_call_is_shown_the_new_schema(
    celeriac_harness,
):
    def define(app, system, *more):
        return app.agent("desk", system=system, tools=["pay", *more])

    def pay(amount: int) -> int: ...
    def pay_in_cents(cents: int) -> int: ...

    old, new = Celeriac(name := unique()), Celeriac(name)
    old.tool(pay, approval=True)
    new.tool(pay_in_cents, name="pay", approval=True)
    new.tool(lambda: "fresh", name="added")
    before, _ = define(old, "Old."), define(new, "New.", "added")
    script = [call("pay", amount=1), call("added"), "Done."]
    harness = celeriac_harness(new, script)
    with old.connected_to(new.given_url()):
        stale = before.start("Go.")
    run = new.run(stale.id)
    assert (
        "now takes" in until(lambda: run.calls() and run.calls()[0].error) and "cents" in run.calls()[0].error
    )
    run.result(PATIENCE)
    assert run.calls()[1].failure == "invalid"
    harness.claude.script = [*script, call("added"), lambda t: t.body["system"][0]["text"] + t.results[0]]
    run.upgrade()
    run.send("Again.")
    assert run.result(PATIENCE) == "New.fresh" == run.fork(4).result(PATIENCE)


def test_an_upgrade_keeps_what_was_the_runs_own_and_waits_for_no_turn(fleet):
    released = []
    run = fleet.start(Reply("One.", hold=lambda: released), "Two.", tools=["echo"], system="Mine.")
    until(lambda: fleet.requests(run))
    with pytest.raises(Conflict, match="middle of a turn"):
        run.upgrade()
    released.append(True)
    reaches(run, "done")
    run.upgrade()
    run.send("Go on.")
    request = fleet.finish(run)
    assert (offered(request), request.body["system"][0]["text"]) == ({"echo"}, "Mine.")


def test_each_method_has_an_async_twin(fleet):
    async def main():
        tenant = unique()
        run = await fleet.shop.clerk.astart(
            fleet.script(call("gated", tag="t"), "Done.", "More."), tenant=tenant
        )
        await run.aapprove((await asyncio.to_thread(pending, run))[0].id)
        await run.aresult(PATIENCE)
        await run.asend("More?")
        assert await run.aresult(PATIENCE) == await (await run.afork()).aresult(PATIENCE) == "More."
        assert (await run.acalls(), await run.amessages()) == (run.calls(), run.messages())
        assert (await fleet.app.adelete(tenant=tenant), await fleet.app.acount(tenant=tenant)) == (2, 0)
        return run

    run = asyncio.run(main())
    public = {
        name for name in vars(type(run)) if not name.startswith("_") and callable(getattr(type(run), name))
    }
    assert all(f"a{name}" in public or name[1:] in {*public, "context"} for name in public)
