"""Schemas, mistakes in definitions, the demo's tools, and the scripted model's own strictness."""

import asyncio
import functools
import socket
from datetime import datetime

import anthropic
import pytest

from celeriac import Budget, Celeriac, Context, DefinitionError, InvalidInput, Price, Run, ToolError
from celeriac.demo.reminders import add_duration_to_datetime, get_current_datetime
from celeriac.testing import ScriptedClaude, call
from support.fleet import until


def search(query: str, context: Context, limit: int = 10) -> list[str]:
    """Search the handbook.

    Args:
        query: Words to look for.
    """
    return [query] * limit


def connect(over: socket.socket) -> None: ...


def test_claude_is_offered_the_schema_from_hints_and_docstring_and_the_function_stays_callable(
    celeriac_harness,
):
    app = Celeriac()
    assert app.tool(read_only=True)(search)("a", None, 2) == ["a", "a"]
    harness = celeriac_harness(app, ["Done."])
    app.agent("a", tools=[search]).start("Go.").result(60)
    offered = harness.claude.requests[0].body["tools"]
    assert [tool["name"] for tool in offered] == ["search", "read_result", "batch_tool"]
    assert offered[0]["description"] == "Search the handbook."
    assert offered[0]["input_schema"] == {
        "type": "object",
        "additionalProperties": False,
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "Words to look for."},
            "limit": {"type": "integer", "default": 10},
        },
    }


def test_partials_generators_and_hints_for_type_checkers_work_as_tools(celeriac_harness):
    def count(to: "int") -> "Unimported":  # noqa: F821
        yield from range(to)
        if not to:
            raise ToolError("Nothing to count.")

    app = Celeriac()
    app.tool(count, approval=lambda arguments: arguments["to"] > 9)
    agent = app.agent("a", tools=[functools.partial(search, limit=2), count])
    calls = [
        call("search", query="q"),
        call("search", query="q", limit=3),
        call("count", to=2),
        call("count", to=0),
    ]
    harness = celeriac_harness(app, [calls, "Done."])
    agent.start("Go.").result(60)
    request = harness.claude.requests[-1]
    found, overridden, *counted = request.outputs
    assert (found, counted) == (
        ["q", "q"],
        [[0, 1], "Nothing to count."],
    ) and "Invalid arguments" in overridden
    assert request.body["tools"][0]["description"] == "Search the handbook."
    assert list(request.body["tools"][0]["input_schema"]["properties"]) == ["query"]


def test_claude_reaches_only_its_agents_tools(fleet):
    assert "no tool 'write'" in fleet.answer(call("write", tag="forbidden"), agent="reader").results[0]


@pytest.mark.parametrize(
    ("define", "remedy"),
    [
        (lambda app: app.tool(search, name="a.b"), "letters, digits"),
        (lambda app: [app.tool(search), app.tool(search)], "Choose another with name="),
        (lambda app: app.tool(search, name="batch_tool"), "built-in"),
        (lambda app: app.tool(connect), "parameter 'over'"),
        (lambda app: app.tool(lambda *args: 1, name="a"), "named parameters"),
        (lambda app: app.tool("search"), "options are keywords"),
        (lambda app: app.tool(search, readonly=True), "read_only"),
        (lambda app: app.tool(search, rate="often"), "10/s"),
        (lambda app: app.tool(search, key="qery"), "query, limit"),
        (lambda app: app.tool(search, approval=lambda qery: qery == "secrets"), "query, limit"),
        (lambda app: app.tool(Celeriac.run), "no object"),
        (lambda app: app.tool(Run.aevents), "async generator"),
        (lambda app: app.agent("a", tools=[None]), "holds None"),
        (lambda app: app.agent("a", budget=5), "takes Budget, not int"),
        (lambda app: app.agent("a", notify=print), "Signature or Task"),
        (lambda app: app.tool(search, per="tenant"), "concurrency="),
        (lambda app: [app.agent("a"), app.agent("a")], "another name"),
        (lambda app: app.agent("a", temperature=0), "Remove it"),
        (lambda app: app.agent("a", output=dict), "free-form dict"),
        (lambda app: app.agent("a", model="claude-next", budget=Budget(usd=1)), "prices="),
    ],
)
def test_a_mistake_is_reported_at_definition_with_its_remedy(define, remedy):
    with pytest.raises(DefinitionError, match=remedy):
        define(Celeriac())


def test_prices_can_be_supplied(celeriac_harness):
    app = Celeriac(prices={"claude-next": Price(input=0, output=1_000_000, cache_read=0)})
    celeriac_harness(app, ["Done."])
    run = app.agent("a", model="claude-next", budget=Budget(usd=100)).start("Go.")
    run.result(60)
    assert run.usage.usd == run.usage.output_tokens > 0


@pytest.mark.parametrize(
    ("start", "amount", "unit", "end"),
    [
        ("2027-01-31", 1, "months", "2027-02-28T00:00:00"),
        ("2028-01-31", 1, "months", "2028-02-29T00:00:00"),
        ("2028-02-29", 1, "years", "2029-02-28T00:00:00"),
        ("2028-02-28 23:59:59", 1, "seconds", "2028-02-29T00:00:00"),
        ("2027-03-31t09:00z", -1, "months", "2027-02-28T09:00:00+00:00"),
        ("2027-12-25", 2, "weeks", "2028-01-08T00:00:00"),
    ],
)
def test_durations_are_right_at_month_ends_and_on_leap_days(start, amount, unit, end):
    assert add_duration_to_datetime(start, amount, unit) == end


def test_the_demos_dates_carry_an_offset_and_an_ambiguous_one_is_refused():
    assert datetime.fromisoformat(get_current_datetime()).tzinfo
    with pytest.raises(ToolError, match="ISO 8601"):
        add_duration_to_datetime("01/02/2027", 1)


USER = {"role": "user", "content": "Hi."}
CALLED = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "f", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "t1"}
MARKED = {"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}}


def after_call(*blocks):
    return {"messages": [USER, CALLED, {"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"extra_body": {"temperature": 0}}, "Extra inputs"),
        ({"extra_body": {"context_management": {}}}, "Extra inputs"),
        ({"messages": [USER, {"role": "assistant", "content": "So"}]}, "prefill"),
        ({"messages": [{"role": "user", "content": " "}]}, "non-whitespace"),
        ({"messages": [{"role": "user", "content": [MARKED] * 5}]}, "maximum of 4"),
        ({"tools": [{"name": "a.b", "input_schema": {"type": "object"}}]}, "pattern"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        (after_call({"type": "text", "text": "x"}, RESULT), "without `tool_result`"),
        (after_call(RESULT, RESULT), "single result"),
        (after_call(RESULT | {"tool_use_id": "t2"}), "unexpected"),
        (after_call(RESULT | {"is_error": True}), "cannot be empty"),
    ],
)
def test_the_scripted_model_refuses_what_the_api_refuses(change, said):
    with ScriptedClaude(lambda _: "Hello.") as claude, pytest.raises(anthropic.BadRequestError, match=said):
        client = anthropic.Anthropic(base_url=claude.url, api_key="k")
        client.messages.create(**{"model": "claude-opus-5-6", "max_tokens": 100, "messages": [USER]} | change)


def test_the_sdk_reads_the_scripted_stream_whose_thinking_is_bound_to_its_prefix():
    with ScriptedClaude([["Hello.", call("f", a=1)], "Bye."]) as claude:
        client = anthropic.Anthropic(base_url=claude.url, api_key="k")
        request = {"model": "claude-opus-5-6", "max_tokens": 100, "system": "One."}
        with client.messages.stream(**request, messages=[USER]) as stream:
            content = stream.get_final_message().to_dict(mode="json")["content"]
        assert (content[1]["text"], content[2]["input"]) == ("Hello.", {"a": 1})
        history = [
            USER,
            {"role": "assistant", "content": content},
            {"role": "user", "content": [RESULT | {"tool_use_id": content[2]["id"]}]},
        ]
        assert client.messages.create(**request, messages=history).content[-1].text == "Bye."
        with pytest.raises(anthropic.BadRequestError, match="signature"):
            client.messages.create(**request | {"system": "Two."}, messages=history)


def test_what_could_be_misread_to_open_a_gate_or_delete_runs_is_refused():
    with pytest.raises(DefinitionError, match="does not fit"):
        Celeriac().tool(search, approval=lambda limt=0: limt > 100)
    with pytest.raises(DefinitionError, match="10/s"):
        Celeriac().tool(search, rate="10/ms")
    with pytest.raises(InvalidInput, match="minutes or months"):
        Celeriac(retention="6M")


def test_an_async_tool_behind_a_plain_decorator_is_cancelled(celeriac_harness):
    app, steps = Celeriac(), []

    async def wait() -> None:
        steps.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("stopped")

    agent = app.agent("a", tools=[functools.wraps(wait)(lambda: wait())])
    celeriac_harness(app, [call("wait")])
    run = agent.start("Go.")
    until(lambda: steps)
    run.cancel()
    assert until(lambda: steps[1:]) == ["stopped"]
