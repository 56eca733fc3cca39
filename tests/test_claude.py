"""Stop reasons, API errors and the prompt cache."""

import itertools
import re

import pytest

from celeriac import RunFailed, RunPaused
from celeriac.testing import Error, Reply, batch, call
from support.fleet import PATIENCE, reaches, unique, until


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


@pytest.mark.parametrize(
    ("agent", "limits"),
    [("clerk", [32_000, 64_000, 128_000]), ("elder", [32_000, 64_000]), ("coder", [1000])],
)
def test_max_tokens_grows_to_the_models_limit_or_stays_as_stated_and_the_text_is_kept(fleet, agent, limits):
    tag = unique()
    run = fleet.start(cut(tag, stop_reason="max_tokens"), lambda t: t.text, agent=agent)
    with pytest.raises(RunFailed, match=f"max_tokens={limits[-1]}"):
        run.result(PATIENCE)
    assert [request.body["max_tokens"] for request in fleet.requests(run)] == limits
    assert run.messages()[-1]["content"][-1]["text"] == "Partial text." and f"start {tag}" not in fleet.ledger
    run.resume()
    assert "more briefly" in run.result(PATIENCE)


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
        Error(400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API."),
        Error(400, "invalid_request_error", "On hold.", "organization_on_hold"),
        Error(400, "invalid_request_error", "Disabled.", "cmek_key_disabled"),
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


def test_after_an_empty_reply_claude_is_asked_to_go_on_but_not_for_ever(fleet):
    assert fleet.start(lambda t: "Second." if "no answer" in t.text else " ").result(PATIENCE) == "Second."
    silent = fleet.start(lambda t: [])
    assert (silent.result(PATIENCE), len(fleet.requests(silent))) == ("", 3)


def test_a_stop_sequence_ends_the_run(fleet):
    assert fleet.start(Reply("Up to here", "stop_sequence")).result(PATIENCE) == "Up to here"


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


def test_a_429_holds_only_that_model_and_credential_and_resume_lifts_it(own):
    limited = own.start(once(Error(429, "rate_limit_error", headers={"retry-after": "3600"})))
    own.worker()
    until(lambda: "limiting" in (limited.reason or ""))
    behind = own.start("Done.")
    assert own.start("Another model.", agent="elder").result(PATIENCE) == "Another model."
    until(lambda: "limiting" in (behind.reason or ""))
    own.workers[0].kill()
    own.worker(env={"ANTHROPIC_API_KEY": "another"})
    assert own.start("Another key.").result(PATIENCE) == "Another key." and behind.status == "running"
    limited.resume()
    assert limited.result(PATIENCE) == behind.result(PATIENCE) == "Done."


def test_the_request_id_is_shown_with_the_turn_and_with_a_failure(fleet):
    run = fleet.start(
        call("echo"), Error(400, "invalid_request_error", "No.", headers={"request-id": "req_bad"})
    )
    with pytest.raises(RunFailed, match="req_bad"):
        run.result(PATIENCE)
    assert re.search(r"Turn 1: .*req_[0-9a-f]{24}", fleet.cli("show", run.id))
