"""Stop reasons, API errors, the prompt cache and compaction."""

import itertools
import json
from datetime import UTC, datetime, timedelta

import pytest

from celeriac import RunFailed, RunPaused
from celeriac.testing import Error, Reply, batch, call
from support.fleet import PATIENCE, Fleet, reaches, unique, until


def once(first, then="Done."):
    return lambda transcript: first if transcript.attempt == 1 else then


def cut(tag, **how):
    return Reply(["Partial text.", batch(call("write", tag=tag))], **how)


@pytest.mark.parametrize(
    "how",
    [
        {"stop_reason": "max_tokens"},
        {"stop_reason": "schema_enforcement_failed"},
        {"stop_reason": "server_timeout"},
        {"stop_reason": "end_turn"},
        {"breaks_with": "eof"},
        {"breaks_with": "reset"},
        {"breaks_with": Error()},
    ],
    ids=str,
)
def test_nothing_runs_from_a_broken_reply_and_watchers_are_told_to_drop_it(fleet, how):
    tag = unique()
    run = fleet.start(once(cut(tag, seconds=0.06, **how)))
    assert run.result(PATIENCE) == "Done."
    assert f"start {tag}" not in fleet.ledger
    events = list(run.events())
    dropped = [event.type for event in events].index("discarded")
    assert "".join(event.text for event in events[dropped:] if event.type == "text") == "Done."
    assert (len(run.messages()), run.usage.turns) == (2, 2)


@pytest.mark.parametrize("given", ['{"tag": ', '{"tag": NaN}', "[1]"])
def test_malformed_tool_input_is_discarded(fleet, given):
    run = fleet.start(once({"type": "tool_use", "name": "write", "input": given}))
    assert (run.result(PATIENCE), run.calls()) == ("Done.", [])


def test_max_tokens_is_raised_a_bounded_number_of_times_and_a_failed_run_resumes(fleet):
    run = fleet.start(
        lambda t: cut(unique(), stop_reason="max_tokens") if t.attempt <= 4 else "Done.", agent="coder"
    )
    with pytest.raises(RunFailed, match="max_tokens"):
        run.result(PATIENCE)
    assert [request.body["max_tokens"] for request in fleet.requests(run)] == [1000, 2000, 4000, 8000]
    run.resume()
    assert run.result(PATIENCE) == "Done."


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (
            Reply(call("echo"), "refusal", {"stop_details": {"category": "cyber", "explanation": "No."}}),
            "cyber: No.",
        ),
        (Reply("x", "brand_new"), "unknown stop reason"),
        (Error(400, "invalid_request_error", "Bad field."), "Bad field."),
        (Error(404, "not_found_error", "No model."), "No model."),
    ],
)
def test_a_permanent_fault_fails_the_run_at_once(fleet, reply, said):
    run = fleet.start(reply)
    with pytest.raises(RunFailed, match=said):
        run.result(PATIENCE)
    assert (len(fleet.requests(run)), run.calls()) == (1, [])


@pytest.mark.parametrize(
    "error",
    [
        Error(401, "authentication_error", "Bad key."),
        Error(402, "billing_error", "No credit."),
        Error(403, "permission_error", "Not allowed."),
        Error(429, "rate_limit_error", "Cap.", "enforced_spend_limit_reached"),
        Error(429, "rate_limit_error", "Cap.", "contract_spend_limit_reached"),
        Error(400, "invalid_request_error", "You have reached your specified API usage limits."),
    ],
    ids=lambda error: error.code or error.type,
)
def test_a_key_or_spend_limit_pauses_until_resumed(fleet, error):
    run = fleet.start(once(error))
    with pytest.raises(RunPaused, match=error.message):
        run.result(PATIENCE)
    run.resume()
    assert run.result(PATIENCE) == "Done."


def test_transient_errors_are_retried(fleet):
    kinds = {
        408: "timeout_error",
        409: "conflict_error",
        500: "api_error",
        504: "timeout_error",
        529: "overloaded_error",
    }
    runs = [fleet.start(once(Error(status, kind))) for status, kind in kinds.items()]
    assert [run.result(PATIENCE) for run in runs] == ["Done."] * 5


def test_a_429_holds_no_slot_honours_retry_after_and_slows_the_fleet(own):
    own.worker("-P", "threads", "-c", "1")
    limited = own.start(once(Error(429, "rate_limit_error", headers={"retry-after": "2"})))
    until(lambda: own.why(limited) == ["clerk: the API is limiting this fleet"])
    other = own.start("Done.")
    assert limited.result(PATIENCE) == other.result(PATIENCE) == "Done."
    assert min(limited.info().updated, other.info().updated) >= limited.info().created + 2000


def test_a_worker_without_a_key_pauses_the_run_with_the_remedy(own):
    own.worker(env={"ANTHROPIC_API_KEY": None})
    with pytest.raises(RunPaused, match="Set ANTHROPIC_API_KEY"):
        own.start("Done.").result(PATIENCE)


def test_an_empty_reply_is_never_replayed(fleet):
    run = fleet.start(lambda t: "Second." if t.text == "Well?" else " ")
    assert run.result(PATIENCE).strip() == ""
    run.send("Well?")
    assert run.result(PATIENCE) == "Second."


def test_a_stop_sequence_ends_the_run(fleet):
    assert fleet.start(Reply("Up to here", "stop_sequence")).result(PATIENCE) == "Up to here"


def test_server_tools_pass_through_with_their_container(fleet):
    container = {"id": "cntr_1", "expires_at": (datetime.now(UTC) + timedelta(hours=1)).isoformat()}
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "1"}}
    result = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {"stdout": "1"}}
    run = fleet.start(
        Reply(use, "pause_turn", {"container": container}),
        [result, call("echo", value=1)],
        "Done.",
        agent="coder",
    )
    fleet.finish(run)
    first, resent, last = fleet.requests(run)
    assert first.body["tools"][0]["name"] == "code_execution" and first.body["metadata"] == {"user_id": "u1"}
    assert resent.messages[-1]["content"][-1] == use
    assert (resent.body["container"], last.body["container"], last.results) == ("cntr_1", "cntr_1", [1])


def test_endless_pauses_are_bounded(fleet):
    run = fleet.start(lambda t: Reply("Still at it.", "pause_turn") if t.turn < 25 else "Done.")
    reaches(run, "paused")
    assert len(fleet.requests(run)) == 21
    run.resume()
    assert run.result(PATIENCE) == "Done."


def test_all_but_the_new_tail_is_a_cache_read_across_workers_and_restarts(own):
    own.worker()
    run = own.start(call("echo", value=1), call("gated", tag="g"), call("echo", value=2), "Done.")
    reaches(run, "waiting")
    own.restart_everything()
    run.approve(run.pending()[0].id)
    own.finish(run)
    usages = [request.usage for request in own.requests(run)]
    for before, after in itertools.pairwise(usages):
        assert (
            after["cache_read_input_tokens"]
            == before["cache_read_input_tokens"] + before["cache_creation_input_tokens"]
        )
    assert own.requests(run)[0].body["cache_control"]["ttl"] == "1h"
    assert "ttl" not in own.answer(call("echo"), agent="reader").body["cache_control"]


def test_sibling_sub_agents_share_one_cache_write(own):
    own.add_workers(2)
    prompts = [own.script(Reply("Yes.", seconds=0.1)) for _ in range(10)]
    own.answer(batch(*(call("helper", prompt=prompt) for prompt in prompts)))
    reads = [
        request.usage["cache_read_input_tokens"]
        for request in own.claude.requests
        if request.prompt in prompts
    ]
    assert (len(reads), reads.count(0)) == (10, 1)


def summaries(messages):
    return json.dumps(messages).count('"compaction"')


def test_compaction_twice_with_a_crash_between_keeps_one_summary_and_the_whole_log(tmp_path):
    def script(transcript):
        compacts = len(json.dumps(transcript.body)) > 40_000
        hold = (lambda: False) if compacts and not crashed else None
        return Reply(call("big", size=15_000) if transcript.turn < 8 else "Done.", hold=hold)

    with Fleet(tmp_path, compact_at=10_000) as fleet:
        crashed, doomed = False, fleet.worker()
        run = fleet.start(script)
        until(lambda: any("iterations" in request.usage for request in fleet.requests(run)))
        doomed.kill()
        crashed = True
        fleet.worker()
        last = fleet.finish(run)
        assert summaries(last.messages) == 1 and len(last.messages) < 8
        assert summaries(run.messages()) >= 2 and len(run.messages()) == 18
        assert run.usage.input_tokens > 20_000
        assert fleet.claude.rejected == []


def test_a_run_compacts_before_the_limit_on_images(fleet):
    run = fleet.start(lambda t: batch(*[call("odd", name="small_png")] * 20) if t.turn < 7 else "Done.")
    assert run.result(PATIENCE) == "Done."
    assert sum("compaction" in request.body for request in fleet.requests(run)) == 1


def test_a_run_compacts_before_the_limit_on_bytes(fleet):
    run = fleet.start(lambda t: batch(*[call("odd", name="full_png")] * 5) if t.turn < 4 else "Done.")
    assert run.result(PATIENCE) == "Done."
    assert any("compaction" in request.body for request in fleet.requests(run))
    fleet.claude.requests.clear()


@pytest.mark.parametrize(
    "refusal",
    [
        Error(400, "invalid_request_error", "prompt is too long: 2 tokens > 1 maximum"),
        Error(413, "request_too_large"),
        Reply("Cut", "model_context_window_exceeded"),
    ],
)
def test_a_conversation_that_is_too_long_is_compacted_and_tried_again(fleet, refusal):
    run = fleet.start(call("echo"), lambda t: "Done." if summaries(t.messages) else refusal)
    assert run.result(PATIENCE) == "Done."
