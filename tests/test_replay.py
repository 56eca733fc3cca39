"""`celeriac.testing.replay`."""

from types import SimpleNamespace

import pytest

from celeriac import Budget, Celeriac, Context, InvalidInput, run_code, sleep
from celeriac.testing import Error, batch, call, replay
from support.fleet import reaches, until


@pytest.fixture
def desk(celeriac_harness):
    app, desk = Celeriac("desk"), SimpleNamespace(price=5, paid=[], item="lamp")

    @app.tool(read_only=True)
    def price(item: str, context: Context) -> list:
        return [item, desk.price, context.data["user"]]

    @app.tool(approval=True)
    def pay(amount: int) -> str:
        desk.paid.append(amount)
        return f"paid {amount}"

    def script(t):
        if t.prompt == "Check.":
            return "Checked." if t.turn else call("price", item="desk")
        return [
            batch(call("price", item=desk.item), call("helper", prompt="Check.")),
            batch(call("pay", amount=9), call("pay", amount=900), call("sleep", seconds=0.01)),
            "Paid.",
            call("run_code", code="await price(item='chair')"),
            "More.",
        ][t.turn]

    agent = app.agent("desk", tools=[price, pay, sleep, run_code, app.agent("helper", tools=[price])])
    desk.app, desk.harness = app, celeriac_harness(app, script)
    run = desk.run = agent.start("Buy.", context={"user": "u1"})
    small, large = desk.harness.pending(run)
    run.approve(small.id, arguments={"amount": 4})
    run.deny(large.id, "Too much.")
    run.result(60)
    run.send("And a chair.")
    assert run.result(60) == "More."
    return desk


def test_recorded_replies_meet_todays_tools(desk):
    asked = len(desk.harness.claude.requests)
    same = replay(desk.run)
    assert (same.difference, same.answer, desk.paid) == (None, "More.", [4, 4])
    desk.price = 6
    changed = replay(desk.run.export(), desk.app).difference
    assert (changed.turn, changed.what) == (1, 'outcome of price({"item":"lamp"})')
    assert (changed.recorded, changed.now) == (["lamp", 5, "u1"], ["lamp", 6, "u1"])
    assert len(desk.harness.claude.requests) == asked and desk.app.count() == 3


def test_todays_model_meets_recorded_outcomes_with_no_side_effect(desk):
    desk.price = None
    assert replay(desk.run, tools="recorded").difference is None
    assert desk.harness.claude.requests[-1].outputs == [["chair", 5, "u1"]]
    desk.item = "sofa"
    changed = replay(desk.run, tools="recorded").difference
    assert (changed.turn, changed.what, changed.now[0]) == (1, "calls", ("price", {"item": "sofa"}))
    assert desk.paid == [4]
    with pytest.raises(InvalidInput, match="app"):
        replay(desk.run.export())


def test_a_failed_run_with_its_own_budget_and_a_shared_prompt_is_the_same_as_itself(celeriac_harness):
    def script(t):
        if "system" in t.body:
            return t.body["system"][0]["text"]
        return Error(400, "invalid_request_error", "No.") if t.turn else [call(n, prompt="Q") for n in "ab"]

    app = Celeriac("twins")
    lead = app.agent("lead", tools=[app.agent(name, system=name) for name in "ab"], budget=Budget(turns=1))
    celeriac_harness(app, script)
    run = lead.start("Q", budget=Budget(turns=9))
    reaches(run, "failed")
    again = replay(run)
    assert (again.difference, again.answer) == (None, None) and again.export.count('"status":"done"') >= 2


def test_two_runs_of_one_agent_with_one_prompt_keep_their_own_replies(celeriac_harness):
    app, numbers = Celeriac("again"), iter([1, 2])

    @app.tool(read_only=True)
    def double(number: int) -> int:
        return 2 * number

    def script(t):
        if t.prompt == "Draw.":
            return str(t.outputs[0]) if t.turn else call("double", number=next(numbers))
        return call("drawer", prompt="Draw.") if t.turn < 2 else "Done."

    lead = app.agent("lead", tools=[app.agent("drawer", tools=[double])])
    celeriac_harness(app, script)
    run = lead.start("Draw twice.")
    assert run.result(60) == "Done." and [child.result() for child in run.children()] == ["2", "4"]
    assert replay(run).difference is None


def test_an_edit_in_a_program_and_an_interrupt_are_no_difference_and_a_fork_says_what_it_lacks(
    celeriac_harness,
):
    app = Celeriac("steered")
    app.tool(lambda amount: amount, name="pay", approval=True)
    agent = app.agent("desk", tools=["pay", run_code])
    script = [call("run_code", code="print(await pay(amount=9))"), call("pay", amount=1)]
    harness = celeriac_harness(app, [*script, lambda t: str(t.messages[2]["content"][0]["content"])])
    run = agent.start("Go.")
    run.approve(harness.pending(run)[0].id, arguments={"amount": 3})
    until(lambda: [made.arguments for made in run.pending()] == [{"amount": 1}])
    run.send("Not that.", interrupt=True)
    assert "A person changed" in run.result(60)
    assert replay(run).difference is replay(run, tools="recorded").difference is None
    with pytest.raises(InvalidInput, match="is a fork"):
        replay(run.fork())
