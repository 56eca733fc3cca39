"""The main job, on our pool and under stock `celery worker`."""

import json

import pytest

from celeriac import NotFound, Status
from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, Fleet, unique


@pytest.fixture(scope="module", params=["ours", "prefork", "threads"])
def fleet(request, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp(request.param)) as fleet:
        fleet.worker() if request.param == "ours" else fleet.worker(
            "-P", request.param, "-c", "4", stock=True
        )
        yield fleet
        assert fleet.claude.rejected == []


def test_a_batch_comes_back_as_one_tool_result_in_invocation_order(fleet):
    request = fleet.answer(
        batch(call("read", tag="slow", seconds=0.2), call("echo", value={"b": 1, "a": [None]}))
    )
    assert request.results == [
        [{"tool_name": "read", "output": "slow"}, {"tool_name": "echo", "output": {"b": 1, "a": [None]}}]
    ]


def test_a_run_reports_its_answer_status_messages_and_cost(fleet):
    run = fleet.start(["Looking.", call("echo", value="hi")], "All done.")
    assert run.result(PATIENCE) == "All done."
    assert run.status == Status.DONE == "done"
    assert [message["role"] for message in run.messages()] == ["user", "assistant"] * 2
    first, second = (request.usage for request in fleet.requests(run))
    usage = run.usage
    assert usage.turns == 2
    assert (
        usage.cache_read_input_tokens
        == first["cache_read_input_tokens"] + second["cache_read_input_tokens"]
        > 0
    )
    priced = usage.input_tokens * 4 + usage.output_tokens * 20 + usage.cache_read_input_tokens * 0.2
    assert usage.usd == pytest.approx((priced + usage.cache_creation_input_tokens * 8) / 1e6)
    assert fleet.app.run(run.id).result(0) == "All done."
    assert run in fleet.app.runs(status="Done", agent="clerk")
    with pytest.raises(NotFound):
        fleet.app.run("no such run")


def test_string_arguments_nested_batches_and_native_calls_form_one_round(fleet):
    as_text = {"name": "echo", "arguments": '{"value": 2}'}
    run = fleet.start(
        [call("echo", value=1), batch(as_text, batch(call("echo", value=3))), call("nap", seconds=0)], "Done."
    )
    one, batched, pid = fleet.finish(run).results
    inner = [{"tool_name": "echo", "output": 3}]
    assert (one, batched) == (
        1,
        [{"tool_name": "echo", "output": 2}, {"tool_name": "batch_tool", "output": inner}],
    )
    assert pid > 0
    assert len({made.id.rpartition("-")[0] for made in run.calls()}) == 1


def test_a_bad_item_fails_alone_with_text_to_act_on(fleet):
    items = [call("serch"), call("typed", numbers=["x"], extra=1), 7, {"name": "echo", "arguments": "{"}]
    run = fleet.start(batch(*items, call("fail"), call("refuse"), call("echo", value="fine")), "Done.")
    unknown, invalid, malformed, unparsed, raised, refused, fine = fleet.finish(run).outputs
    assert "no tool 'serch'" in unknown and "echo" in unknown
    assert "numbers.0: Input should be a valid integer" in invalid and "extra" in invalid
    assert "Malformed" in malformed
    assert "not valid JSON" in unparsed
    assert (raised, refused, fine) == ("KeyError: 'boom'", "Out of stock.", "fine")
    assert "raise KeyError(message)" in run.calls()[4].traceback


@pytest.mark.parametrize("given", [{}, {"invocations": []}, {"invocations": "nonsense"}])
def test_an_empty_or_malformed_batch_gets_an_error_result(fleet, given):
    [result] = fleet.answer(call("batch_tool", **given)).tool_results
    assert result["is_error"] and "non-empty list" in result["content"]


def test_text_is_decoded_only_where_a_container_is_wanted(fleet):
    sent = json.dumps(
        [{"name": "typed", "arguments": {"numbers": "[1, 2]", "text": "[1]", "day": "2028-02-29"}}]
    )
    request = fleet.answer(call("batch_tool", invocations=sent))
    assert request.outputs == [[[1, 2], "[1]", "date", "a"]]
    assert request.messages[1]["content"][-1]["input"] == {"invocations": sent}


def test_a_call_runs_in_a_chord_with_context_that_claude_cannot_see_or_set(fleet):
    run = fleet.start(
        batch(call("whoami"), call("whoami", context={"tenant": "evil"})), "Done.", context={"tenant": "t-7"}
    )
    seen, forged = fleet.finish(run).outputs
    assert (seen["run"], seen["attempt"], seen["data"]) == (run.id, 1, {"tenant": "t-7"})
    assert (seen["call"], seen["chord"]) == (f"{seen['group']}-0", "celeriac.shop.turn")
    assert "Invalid arguments" in forged
    assert "t-7" not in json.dumps(fleet.requests(run)[0].body)


def test_the_same_id_twice_starts_one_run(fleet):
    prompt, run_id = fleet.script(Reply("Once.", seconds=0.05)), unique("order/7: ")
    runs = [fleet.shop.clerk.start(prompt, id=run_id) for _ in range(2)]
    assert [run.result(PATIENCE) for run in runs] == ["Once."] * 2
    assert runs[0].usage.turns == 1


def test_a_prompt_may_be_content_blocks(fleet):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Rules"}}
    run = fleet.shop.clerk.start([{"type": "text", "text": fleet.script("Read.")}, document])
    assert run.result(PATIENCE) == "Read."
    assert run.messages()[0]["content"][1] == document


def test_a_batch_of_a_thousand_comes_back_whole_and_in_order(fleet):
    assert fleet.answer(batch(*(call("echo", value=n) for n in range(1000)))).outputs == list(range(1000))


def test_retries_keep_the_call_id_and_then_give_up(fleet):
    run = fleet.start(batch(call("flaky", succeed_on=2), call("flaky", succeed_on=9)), "Done.")
    recovered, failed = fleet.finish(run).outputs
    first, second = run.calls()
    assert (recovered, failed) == ([2, first.id], "ConnectionError: not yet")
    assert fleet.ledger.count(f"flaky {second.id}") == 3


def test_a_timeout_frees_the_run_and_only_a_safe_call_is_retried(fleet):
    write, read, gate = unique(), unique(), unique()
    run = fleet.start(
        batch(call("slow_write", tag=write, gate=gate), call("slow_read", tag=read, gate=gate)), "Done."
    )
    unsafe, safe = fleet.finish(run).outputs
    fleet.open(gate)
    assert "timed out" in unsafe and "unknown" in unsafe
    assert "timed out" in safe and "unknown" not in safe
    assert [made.attempt for made in run.calls()] == [1, 2]
