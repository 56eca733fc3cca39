"""The API's features: what each model lacks, server tools, fallbacks, tool options, and prices."""

import json
import typing
from datetime import UTC, datetime
from typing import Annotated

import anthropic
import pydantic
import pytest
from anthropic.tools.memory import BetaAsyncLocalFilesystemMemoryTool, BetaLocalFilesystemMemoryTool

from celeriac import Budget, Celeriac, DefinitionError, RunFailed
from celeriac.testing import Error, Reply, batch, call
from support.fleet import PATIENCE, unique

CODE = "code_execution_20260120"
USE = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "1"}}
RESULT = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {"stdout": "1"}}
CONTAINER = {"container": {"id": "cntr_1", "expires_at": datetime(2020, 1, 1, tzinfo=UTC).isoformat()}}


def refused(message):
    return Error(400, "invalid_request_error", message)


def from_code(tool, **arguments):
    return call(tool, **arguments) | {"caller": {"type": CODE, "tool_id": "srvtoolu_1"}}


def echo(value: int = 0) -> int:
    return value


@pytest.fixture
def play(celeriac_harness):
    """Runs an agent of a fresh app, and gives the run and the requests."""

    def play(script, app=None, **options):
        app = app or Celeriac()
        agent = app.agent("a", **options)
        harness = celeriac_harness(app, script)
        run = agent.start("Go.")
        run.result(PATIENCE)
        return run, list(harness.claude.requests)

    return play


@pytest.mark.parametrize("model", typing.get_args(typing.get_args(anthropic.types.Model)[0]))
def test_every_model_that_the_sdk_names_works_with_our_defaults_and_is_priced(play, model):
    run, _ = play([call("echo"), "Done."], tools=[echo], model=model, budget=Budget(usd=1))
    assert run.usage.usd > 0 and run.usage.turns == 2


PLATFORMS = {
    "threshold": (
        '"context_management"',
        "'m' does not support the 'compact_20260112' context management strategy",
    ),
    "beta": ('"context_management"', "invalid beta flag"),
    "eager": (
        "eager_input_streaming",
        "tools.3.custom.eager_input_streaming: Extra inputs are not permitted",
    ),
    "ttl": ('"ttl"', "system.0.cache_control.ephemeral.ttl: Extra inputs are not permitted"),
    "cache": ("cache_control", "This model does not support prompt caching."),
    "limit": ('"max_tokens": 32000', "max_tokens: 32000 > 8192, which is the maximum allowed"),
}


def test_what_a_platform_refuses_of_our_defaults_is_dropped_and_the_whole_fleet_remembers(own):
    def strict(transcript):
        body = json.dumps(transcript.body)
        return next((refused(said) for sign, said in PLATFORMS.values() if sign in body), None) or (
            "Done." if transcript.turn else call("echo")
        )

    first = own.worker()
    assert own.start(strict).result(PATIENCE) == "Done."
    first.kill()
    own.worker()
    later = own.start(strict)
    assert later.result(PATIENCE) == "Done." and len(own.requests(later)) == 2


@pytest.mark.parametrize("platform", PLATFORMS)
def test_only_what_was_refused_is_dropped(play, platform):
    sign, said = PLATFORMS[platform]
    app = Celeriac()
    app.tool(echo, approval=True)
    _, [*_, last] = play(
        lambda t: refused(said) if sign in json.dumps(t.body) else "Done.", app, tools=[echo]
    )
    still_there = {other for other, _ in PLATFORMS.values() if other in json.dumps(last.body)}
    assert {other for other, _ in PLATFORMS.values()} - still_there <= {sign, '"ttl"' * (platform == "cache")}


def test_a_refusal_that_was_not_about_our_defaults_teaches_nothing(own):
    own.worker()
    with pytest.raises(RunFailed, match="cache_control"):
        own.start(refused("metadata.cache_control: Extra inputs are not permitted")).result(PATIENCE)
    assert "cache_control" in own.answer(call("echo")).body


def test_a_typed_answer_is_asked_for_in_words_where_the_api_cannot_enforce_it(play):
    run, [request] = play(['```json\n{"value": [1]}\n```'], output=list[int], model="claude-sonnet-4-0")
    assert run.result() == [1] and "schema" in request.body["system"][-1]["text"]


def test_a_program_gets_whole_results_its_container_and_no_message_until_it_ends(celeriac_harness):
    app, skills = Celeriac(), [{"type": "anthropic", "skill_id": "xlsx"}]

    @app.tool(allowed_callers=[CODE], approval=lambda count: count == 1)
    def rows(count: int) -> list:
        return [{"row": "x" * 100}] * count

    agent = app.agent("a", tools=[rows, echo], container={"skills": skills})
    script = [
        Reply([USE, from_code("rows", count=2000)], stop=CONTAINER),
        Reply([from_code("rows", count=1), from_code("echo")], stop=CONTAINER, whole=True),
        [RESULT, batch(call("rows", count=2)), call("rows", count=2)],
        "Done.",
    ]
    harness = celeriac_harness(app, script)
    run = agent.start("Go.")
    [asked] = harness.pending(run)
    run.send("Hurry.")
    run.approve(asked.id)
    assert run.result(PATIENCE) == "Done."
    first, whole, held, last = harness.claude.requests
    assert first.body["tools"][0] == {"type": CODE, "name": "code_execution"}
    assert whole.results == [[{"row": "x" * 100}] * 2000] and "cannot be called from code" in held.results[1]
    assert (held.text, last.text) == ("", "Hurry.") and all("only from" in text for text in last.outputs)
    assert last.body["container"] == {"id": "cntr_1", "skills": skills}


def test_a_container_is_sent_until_it_is_refused(fleet):
    gone = lambda t: refused("Container not found") if "container" in t.body else "Done."  # noqa: E731
    run = fleet.start(Reply(USE, "pause_turn", CONTAINER), [RESULT, call("echo")], gone, agent="coder")
    assert run.result(PATIENCE) == "Done."
    assert [request.body.get("container") for request in fleet.requests(run)] == [
        None,
        "cntr_1",
        "cntr_1",
        None,
    ]
    assert fleet.requests(run)[1].messages[-1]["content"][-1] == USE


def test_a_message_waits_while_a_call_to_an_mcp_server_is_open(fleet):
    use = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "x", "server_name": "s", "input": {}}
    result = {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": []}
    run = fleet.start(
        [use, call("write", tag=(tag := unique()), gate=tag)], [result, "First."], lambda t: t.text
    )
    fleet.noted(f"start {tag}")
    run.send("Second.")
    fleet.open(tag)
    assert run.result(PATIENCE) == "Second."


def test_only_the_serving_models_calls_run_after_a_fallback(fleet):
    declined, served = unique(), unique()
    handover = {"type": "fallback", "from": {"model": "claude-opus-5-6"}, "to": {"model": "claude-opus-4-8"}}
    cut = {"type": "tool_use", "name": "write", "input": '{"tag": "'}
    reply = ["Refunding.", call("write", tag=declined), USE, cut, handover, call("write", tag=served)]
    run = fleet.start(Reply(reply, seconds=0.1), "Done.")
    kept = fleet.finish(run).messages[1]["content"]
    assert [block["type"] for block in kept] == ["text", "fallback", "tool_use"]
    assert [made.output for made in run.calls()] == [served] and f"start {declined}" not in fleet.ledger


def test_the_answer_is_the_text_after_the_last_server_call(fleet):
    assert fleet.start(["Let me look.", USE, RESULT, "It is ", "1."]).result(PATIENCE) == "It is 1."


def test_the_users_own_features_get_their_betas_beside_the_users_own(play, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "anthropic-beta: theirs-2026-01-01")
    _, [request] = play(
        ["Done."],
        tools=[{"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-5-6"}],
        system=[{"type": "text", "text": f"{n}", "cache_control": {"type": "ephemeral"}} for n in range(4)],
        context_management={"edits": [{"type": "clear_tool_uses_20250919"}, {"type": "compact_20260112"}]},
        fallbacks="default",
        mcp_servers=[{"type": "url", "name": "s", "url": "https://mcp.test"}],
        betas=["server-side-fallback-2026-06-01"],
    )
    betas = request.headers["Anthropic-Beta"].split(",")
    assert betas[0] == "theirs-2026-01-01" and sum("fallback" in beta for beta in betas) == 1
    assert request.body["tools"][0] == {"type": "mcp_toolset", "mcp_server_name": "s"}


def used(kind=None, model=None, **counts):
    named = {"type": kind, "model": model}
    zero = dict.fromkeys(
        ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"), 0
    )
    return zero | {"cache_creation": {}} | counts | {key: value for key, value in named.items() if value}


M = 1_000_000


@pytest.mark.parametrize(
    ("model", "usage", "usd"),
    [
        ("claude-fable-5-2", used(cache_read_input_tokens=M), 0.2),
        ("claude-opus-5-6", used(input_tokens=M) | {"speed": "fast", "inference_geo": "us"}, 8.8),
        ("us.anthropic.claude-opus-5-6", used(input_tokens=M), 4.4),
        ("claude-opus-5-6", used() | {"server_tool_use": {"web_search_requests": 3}}, 0.03),
        (
            "claude-haiku-5-5",
            used(input_tokens=160_000)
            | {
                "iterations": [
                    used("message", input_tokens=80_000),
                    used("advisor_message", "claude-opus-5-6", output_tokens=M),
                    used("message", input_tokens=80_000),
                ]
            },
            20.016,
        ),
        (
            "claude-fable-5-2",
            used(output_tokens=M)
            | {
                "iterations": [
                    used("message", "claude-fable-5-2", input_tokens=M),
                    used("fallback_message", "claude-opus-4-8", output_tokens=M),
                ]
            },
            33,
        ),
    ],
)
def test_dollars_follow_what_the_api_bills(play, model, usage, usd):
    assert play([Reply("Done.", usage=usage)], model=model)[0].usage.usd == pytest.approx(usd)


def test_five_hundred_deferred_tools_get_a_search_tool_and_can_be_called(play):
    app = Celeriac()
    for number in range(500):
        app.tool(echo, name=f"tool_{number}", defer_loading=True)
    script = [batch(call("tool_499", value=1), call("tool_49x")), "Done."]
    _, [first, last] = play(script, app, tools=[f"tool_{number}" for number in range(500)])
    assert (
        first.body["tools"][0]["type"].startswith("tool_search") and first.body["tools"][1]["defer_loading"]
    )
    assert last.outputs[0] == 1 and "Did you mean tool_49" in last.outputs[1] and len(last.outputs[1]) < 200


def test_a_strict_tool_is_closed_and_its_bounds_still_hold(play):
    class Line(pydantic.BaseModel):
        count: Annotated[int, pydantic.Field(le=5)]

    app = Celeriac()
    app.tool(lambda: None, name="unused")

    @app.tool(strict=True, input_examples=[{"line": {"count": 1}}])
    def order(line: Line) -> int:
        return line.count

    _, [first, last] = play([call("order", line={"count": 6}), "Done."], app, tools=[order])
    assert first.body["tools"][0]["strict"] and "less than or equal to 5" in last.results[0]


def test_functions_and_the_sdks_classes_serve_anthropics_client_side_tools(play, tmp_path):
    app = Celeriac()

    @app.tool(type="bash_20250124")
    def shell(command: str = "", restart: bool = False) -> str:
        return f"ran {command}"

    @app.tool(type="text_editor_20250728", key="path")
    def edit(**arguments) -> dict:
        return arguments

    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "max_characters": 9}
    script = [
        [call("bash", command="ls"), call(editor["name"], command="view", path="/a")],
        call("memory", command="create", path="/memories/a", file_text="Kept."),
        batch(*(call("memory", command="view", path=f"/memories/{name}") for name in "ab")),
        "Done.",
    ]
    tools = [shell, editor, BetaLocalFilesystemMemoryTool(str(tmp_path))]
    _, [first, second, _, last] = play(script, app, tools=tools)
    assert first.body["tools"][:3] == [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "memory_20250818", "name": "memory"},
        editor,
    ]
    assert second.results == ["ran ls", {"command": "view", "path": "/a"}]
    assert "Kept." in last.outputs[0] and last.outputs[1].startswith("The path /memories/b")
    awaited = [call("memory", command="view", path="/memories/a"), lambda t: t.results[0]]
    assert (
        "Kept."
        in play(awaited, Celeriac("other"), tools=[BetaAsyncLocalFilesystemMemoryTool(str(tmp_path))])[
            0
        ].result()
    )


def test_what_could_not_work_is_refused_when_it_is_defined():
    def free_form(data: dict): ...

    for said, define in {
        "Bind a function": lambda app: app.agent("a", tools=[{"type": "bash_20250124", "name": "bash"}]),
        "Remove name": lambda app: app.tool(echo, type="bash_20250124", name="shell"),
        "Use a bash": lambda app: app.tool(echo, type="web_search_20260318"),
        "input_examples": lambda app: app.tool(echo, input_examples=[{"value": "x"}]),
        "free-form": lambda app: app.agent("a", tools=[app.tool(free_form, strict=True)]),
        "allowed_callers": lambda app: app.tool(echo, allowed_callers=["code"]),
        "Use system=": lambda app: app.agent("a", instructions="Be kind."),
        "Use tools=": lambda app: app.agent("a", tols=[]),
    }.items():
        with pytest.raises(DefinitionError, match=said):
            define(Celeriac())
    with pytest.raises(AttributeError, match="'Celeriac' object has no attribute 'agents'"):
        _ = Celeriac().agents


def test_citable_blocks_and_references_are_sent_as_blocks_where_the_api_takes_them(play):
    found = {
        "type": "search_result",
        "source": "kb/1",
        "title": "T",
        "content": [{"type": "text", "text": "x"}],
    }
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "x"}}
    document |= {"citations": {"enabled": True}}
    reference = {"type": "tool_reference", "tool_name": "give"}

    def give(what: str):
        return {"found": [found, found], "document": document, "reference": [reference]}[what]

    calls = [call("give", what=what) for what in ("found", "document", "reference")]
    _, [_, alone, batched] = play([calls, batch(*calls), "Done."], tools=[give])
    results = [result["content"] for result in alone.tool_results]
    assert (results[0], results[1][-1], results[2]) == ([found, found], document, [reference])
    result, *after = batched.messages[-1]["content"]
    assert document in result["content"] and after == [found, found]
