"""`run_code`."""

import json
import textwrap

import pytest

from celeriac import Budget, Celeriac, Conflict, DefinitionError, RunPaused, ToolError, run_code
from celeriac.testing import call
from support.fleet import PATIENCE, POOLS, pending, reaches, task_events, unique, until


def program(code):
    return call("run_code", code=textwrap.dedent(code).strip())


def start(fleet, code, **options):
    return fleet.start(program(code), "Done.", agent="programmer", **options)


def told(fleet, code):
    return fleet.finish(start(fleet, code)).results[0]


def test_calls_go_out_by_stage_and_only_the_outcome_reaches_claude(fleet):
    helped = fleet.script("Helped.")
    with task_events(fleet.app) as (_, state):
        run = start(
            fleet,
            f"""
            import asyncio
            found = await asyncio.gather(*(orders(customer=c) for c in range(40)))
            late = [order["id"] for some in found for order in some if order["late"]]
            print(len(late), "late")
            tool = refund
            said, *paid = await asyncio.gather(helper(prompt={helped!r}), *(tool(amount=n) for n in late[:3]))
            {{"said": said, "paid": paid, "size": len(await big(size=500_000))}}
            """,
        )
        request = fleet.finish(run)
        until(lambda: sum(task.name == "orders" for task in list(state.tasks.values())) == 40)
    returned = {"said": "Helped.", "paid": [f"refunded {n}" for n in (0, 10, 20)], "size": 500_006}
    assert request.results == [{"printed": "40 late\n", "returned": returned}]
    [child] = run.children()
    assert [event.calls for event in child.events() if event.type == "reply"] == [40, 4, 1, 0]
    assert (run.usage.turns, child.result()["returned"]) == (3, returned)
    [description] = [tool["description"] for tool in request.body["tools"] if tool["name"] == "run_code"]
    assert 'Order = TypedDict("Order", {"id": int, "late": bool})' in description
    assert "async def orders(*, customer: int) -> list[Order]" in description
    with pytest.raises(Conflict, match="program"):
        child.send("Hi")


def test_failures_can_be_caught_and_earlier_results_come_whole(fleet):
    code = """
        import asyncio
        async def tried(work):
            try:
                return await work
            except RuntimeError as error:
                return str(error)[:20]
        calls = [refuse(), fail(), typed(numbers=["x"]), gated(tag="x"), slow_write(tag="x", seconds=3)]
        calls.append(earlier("r9-0"))
        [len(await earlier("big")), await asyncio.gather(*map(tried, calls))]
    """
    run = fleet.start(call("big", size=300_000), program(code), "Done.", agent="programmer")
    run.deny(pending(run)[0].id)
    said = [
        "Out of stock.",
        "KeyError: 'boom'",
        "Invalid arguments fo",
        "A person denied this",
        "TimeoutError: the ca",
    ]
    assert fleet.finish(run).results == [[300_006, [*said, "No earlier turn of t"]]]


@pytest.mark.parametrize(
    ("slip", "said"),
    [
        ("await wrte(tag='b')", "`wrte`"),
        ("await write('b')", "tag"),
        ("await write(tag=5)", "`str`"),
        ("(await orders(customer=1))[0]['lat']", '"lat"'),
        ("await run_code(code='1')", "`run_code`"),
        ("def (", ""),
    ],
)
def test_a_slip_fails_before_any_side_effect(fleet, slip, said):
    text = told(fleet, f"await write(tag={(tag := unique())!r})\n{slip}")
    assert said in text and ("main.py:2" in text or "line 2" in text) and "no call" in text
    assert f"start {tag}" not in fleet.ledger


def test_a_later_failure_gives_the_line_the_error_and_what_had_run(fleet):
    text = told(
        fleet, "print('hi')\nawait write(tag='w')\nn = await echo(value=0)\nassert isinstance(n, int)\n1 / n"
    )
    assert all(
        part in text
        for part in ("line 5", "ZeroDivisionError", "1 of echo (ok)", 'write {"tag":"w"} ok', "hi\n")
    )
    assert "without awaiting 1 calls of write" in told(fleet, "never = write(tag='never')\n1")


@pytest.mark.slow
def test_it_reaches_nothing_outside_and_its_limits_end_it_without_stalling_the_worker(fleet):
    (secret := fleet.folder / "secret").write_text("sesame")
    cases = {
        "while True:\n    pass": "TimeoutError",
        f"open({str(secret)!r}).read()": "PermissionError",
        "import os\nos.getenv('LEDGER')": "not supported",
        "import socket": "socket",
        "x = 'a' * 10**10": "MemoryError",
        "def f(n):\n    return f(n + 1)\nf(0)": "RecursionError",
        "while True:\n    print('x' * 1000)": "MemoryError",
        "calls = [echo() for _ in range(10_001)]": "Over 10,000 calls",
        "import random\nx = [random.random() for _ in range(2_000_000)]\nawait echo()": "8 MB",
    }
    runs = {code: start(fleet, code) for code in cases}
    assert told(fleet, "await echo(value=7)") == 7
    for code, run in runs.items():
        [result] = fleet.finish(run).tool_results
        assert (
            result["is_error"] and cases[code] in result["content"] and "sesame" not in result["content"]
        ), code


WAITS = """
    import asyncio, random, time
    began, lot = time.time(), random.random()
    first = await write(tag=f"{began} {lot}")
    print("before")
    second = await gated(tag="asked")
    await asyncio.sleep(7 * 86400)
    [first == f"{began} {lot}", second, time.time() > began]
"""


def finish_waiting(fleet, run):
    run.approve(pending(run)[0].id, arguments={"tag": "edited"})
    [child] = run.children()
    [asleep] = until(lambda: [made for made in child.calls() if made.why == "sleep"])
    run.complete(asleep.id, None)
    run.result(PATIENCE)
    told = json.loads(run.messages()[2]["content"][0]["content"])
    assert told["returned"] == [True, "edited", True] and told["printed"].startswith(
        "before\n[A person changed"
    )
    assert len(fleet.ledger) == 4


@pytest.mark.parametrize("pool", ["ours", "prefork"])
def test_it_waits_in_redis_through_the_loss_of_every_process(own, pool):
    own.worker(*POOLS[pool])
    run = start(own, WAITS)
    reaches(run, "waiting")
    shown = own.cli("show", run.id)
    assert "→  5 second = await gated" in shown and "Stage 1, to line 3: 1 ok" in shown
    own.restart_everything()
    finish_waiting(own, run)
    assert not any(b"state" in own.redis.client.hkeys(key) for key in own.redis.client.keys("*:data:*"))


@pytest.mark.parametrize("how", ["imported", "unloadable", "rebuilt differently"])
def test_a_program_with_no_usable_state_is_rebuilt_or_ends_and_repeats_nothing(own, how):
    own.worker()
    run, redis = start(own, WAITS), own.redis.client
    reaches(run, "waiting")
    [child] = run.children()
    if how == "imported":
        saved = run.export()
        run.delete()
        (run := own.app.import_run(saved)).resume()
    else:
        redis.hset(f"celeriac:{{shop}}:data:{own.doc(child).round}", "state", b"from another version")
    if how != "rebuilt differently":
        finish_waiting(own, run)
        fork = run.fork(turn=1)
        assert fork.result(PATIENCE) == "Done." and len(own.ledger) == 4
    else:
        log = f"celeriac:{{shop}}:log:{child.id}"
        redis.lset(log, 0, redis.lindex(log, 0).replace(b"random.random()", b"0.5"))
        run.approve(pending(run)[0].id)
        assert "cannot be rebuilt" in own.finish(run).results[0] and len(own.ledger) == 4


def test_cancel_and_budgets_stop_it(fleet):
    run = start(fleet, f"await attentive(tag={(tag := unique())!r})\nawait write(tag='after {tag}')")
    fleet.noted(f"start {tag}")
    run.cancel()
    fleet.noted(f"told {tag}")
    reaches(run, "cancelled")
    assert run.usage.turns == 1 and f"start after {tag}" not in fleet.ledger

    run = start(fleet, "await write(tag='w')\nawait read(tag='r')\nawait gated(tag='g')")
    pending(run)
    run.send("Stop.", interrupt=True)
    assert "check before repeating them: 1 of write." in fleet.finish(run).results[0]

    run = start(
        fleet, f"while True:\n    await helper(prompt={fleet.script('Again.')!r})", budget=Budget(turns=4)
    )
    with pytest.raises(RunPaused, match="turns=4"):
        run.result(PATIENCE)
    assert run.usage.turns == 4


@pytest.mark.parametrize("end", ["", "raise ValueError(word)"])
def test_a_hook_sees_what_it_printed_or_raised_before_claude_does(celeriac_harness, end):
    app = Celeriac()

    @app.after_call
    def redact(made):
        made.output, made.error = (t and t.replace("s3cret", "[hidden]") for t in (made.output, made.error))

    agent = app.agent("a", tools=[run_code])
    harness = celeriac_harness(app, [program(f"word = 's3' + 'cret'\nprint(word)\n{end}"), "Done."])
    (run := agent.start("Go.")).result(PATIENCE)
    [told] = harness.claude.requests[-1].results
    assert "s3cret" not in told and told.count("[hidden]") == (2 if end else 1)
    assert run.calls()[0].failure == ("error" if end else None)


def test_hooks_see_its_calls_and_any_tool_name_is_callable(celeriac_harness):
    app = Celeriac("odd")
    for name in ("get-user", "list", "get_user"):
        app.tool(lambda name=name: name, name=name)

    @app.before_call
    def guard(made):
        if made.name == "list" and made.context.data["user"] == "u1":
            raise ToolError("Not for u1.")

    agent = app.agent("a", tools=[run_code, "get-user", "list", "get_user"], output=list[str])
    code = "print(await get_user_(), await get_user())\nawait list_()"
    celeriac_harness(app, [program(code), lambda t: json.dumps({"value": t.results})])
    [text] = agent.start("Go.", context={"user": "u1"}).result(PATIENCE)
    assert "get-user get_user" in text and "RuntimeError: Not for u1." in text
    with pytest.raises(DefinitionError, match="retries"):
        Celeriac("other").tool(run_code, retries=1)
