"""Hooks, resources, and a client for each tenant."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from celeriac import Celeriac, DefinitionError, File, RunFailed, RunPaused
from celeriac.testing import Error, Reply, batch, call
from support import hooked
from support.fleet import PATIENCE, pending, until


@pytest.mark.parametrize("pool", [(), ("-P", "prefork", "-c", "1")], ids=str)
def test_call_hooks_guard_and_redact_every_kind_of_tool_and_resources_open_and_close_once(own, pool):
    worker = own.serve(hooked).worker(*pool)
    texts = ["loud", "forbidden", "breaks before", "breaks after", "a s3cret", "fails"]
    kinds = ("plain", "awaited", "as_task")
    waiting = [call("helper", prompt=own.script("My s3cret.")), call("webhook"), call("sleep", seconds=0)]
    calls = [call(kind, text=text) for kind in kinds for text in texts]
    run = own.start(batch(*calls, *waiting), "Done.", tenant="acme", context={"a": 1})
    run.complete(pending(run)[0].id, {"token": "s3cret"})
    told = own.finish(run).outputs
    assert told == [
        *[
            "LOUD",
            "Not allowed.",
            "The tool did not run: a hook raised KeyError.",
            "The tool may have run, but its outcome is withheld: a hook raised KeyError.",
            "[hidden]",
            "OSError: [hidden]",
        ]
        * 3,
        *["[hidden]"] * 3,
    ]
    assert [made.output or made.error for made in run.calls()] == told
    assert not {"ran forbidden", "ran breaks before"} & set(own.ledger)
    assert own.ledger.count("before helper for acme {'a': 1}") == 1
    assert all(
        "pool" not in json.dumps(tool)
        for tool in own.requests(run)[0].body["tools"]
        if tool["name"] == "awaited"
    )
    worker.popen.terminate()
    worker.popen.wait(PATIENCE)
    lives = sorted(entry.rpartition(" ")[0] for entry in own.ledger if entry.startswith(("opened", "closed")))
    assert lives == ["closed client", "closed pool", "opened client", "opened pool"]


def first_of_server(transcript):
    offered = (tool for tool in transcript.body["tools"] if tool["name"].startswith("mcp_"))
    return next(tool["name"] for tool in offered if not tool["input_schema"].get("required"))


def test_a_call_hook_sees_an_mcp_tool(own):
    own.serve(hooked).worker()
    run = own.start(lambda t: "Done." if t.turn else call(first_of_server(t)), agent="remote")
    own.finish(run)
    assert f"before {run.calls()[0].name} for None {{}}" in own.ledger


def test_turn_hooks_stop_a_run_before_the_request_or_before_any_call_goes_out(own):
    own.serve(hooked).worker()
    screened = own.shop.clerk.start("A jailbreak.")
    slow = Reply(batch(call("look", tag="early"), call("look", tag="vetoed")), seconds=0.5)
    vetoed = own.start(slow, labels={"user": "ann"})
    for run, reason in ((screened, "Screened"), (vetoed, "Vetoed for ann")):
        with pytest.raises(RunFailed, match=reason):
            run.result(PATIENCE)
    assert (own.ledger, len(own.claude.requests), vetoed.usage.turns, len(vetoed.messages())) == ([], 1, 1, 1)


def test_approval_and_key_functions_can_take_the_context(own):
    own.serve(hooked).worker()
    first = own.start(call("theirs", tag="a", gate="go"), "Done.", context={"account": 1})
    own.noted("start a")
    same = own.start(call("theirs", tag="b"), "Done.", context={"account": 1})
    own.finish(own.start(call("theirs", tag="c"), "Done.", context={"account": 2}))
    own.finish(own.start(call("theirs", tag="d"), "Done.", context={"account": 1}, tenant="another"))
    assert until(same.calls)[0].why == "key" and pending(own.start(call("theirs", tag="e"), tenant="wary"))
    own.open("go")
    assert [own.finish(run).results for run in (first, same)] == [["a"], ["b"]]


def test_a_tenants_bad_key_or_rate_limit_holds_only_that_tenant_and_no_key_is_stored(own):
    own.serve(hooked).worker()

    def answer(transcript):
        key = re.search(r"key-of-\w+", str(transcript.headers))[0]
        return {
            "key-of-bad": Error(401, "authentication_error", "invalid x-api-key"),
            "key-of-busy": Error(429, "rate_limit_error", headers={"retry-after": "600"}),
        }.get(key, key.upper())

    bad, busy = own.start(answer, tenant="bad"), own.start(answer, tenant="busy")
    with pytest.raises(RunPaused, match="Mend the key"):
        bad.result(PATIENCE)
    until(lambda: own.why(busy) == ["clerk: the API is limiting this fleet"])
    assert own.start(answer, tenant="good").result(PATIENCE) == "KEY-OF-GOOD"
    assert b"key-of" not in b"".join(path.read_bytes() for path in own.redis.folder.rglob("*.aof"))


def test_a_resource_that_comes_too_late_or_has_no_class_is_refused():
    @dataclass
    class Secrets:
        token: str

    def use(secrets: Secrets) -> None: ...
    def late() -> Secrets: ...
    def plain() -> Iterator[str]:
        yield ""

    app = Celeriac()
    app.tool(use)
    with pytest.raises(DefinitionError, match="before the tool 'use'"):
        app.resource(late)
    with pytest.raises(DefinitionError, match="a class of its own"):
        app.resource(plain)
    with pytest.raises(DefinitionError, match="one argument"):
        app.before_call(lambda: None)


def test_a_hook_sees_attachments_and_can_take_them_away(celeriac_harness):
    app = Celeriac()
    app.tool(lambda: [File(b"ann@example.com"), File(b"Harmless.")], name="files")

    @app.after_call
    def redact(made):
        made.attachments = [block for block in made.attachments if "@" not in block["source"]["data"]]

    agent = app.agent("a", tools=["files"])
    harness = celeriac_harness(app, [call("files"), "Done."])
    (run := agent.start("Go.")).result(PATIENCE)
    assert "Harmless." in str(harness.claude.requests[-1].body) and "ann@" not in run.export()


def test_what_a_client_factory_raises_is_not_stored(celeriac_harness):
    app = Celeriac()
    agent = app.agent("a")
    celeriac_harness(app, ["Done."])
    app.registry.client = lambda: {}["sk-ant-s3cret"]
    app.registry.claude.reset()
    with pytest.raises(RunPaused, match="client= raised KeyError"):
        (run := agent.start("Go.")).result(PATIENCE)
    assert "s3cret" not in run.export()
