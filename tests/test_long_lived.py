"""Approvals, waiting, steering, budgets, sub-agents, events and schedules."""

from datetime import UTC, datetime, timedelta

import pydantic
import pytest

from celeriac import Budget, Celeriac, Conflict, DefinitionError, NotFound, RunCancelled, RunFailed, RunPaused
from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, pending, reaches, unique, until
from support.shop import Report


def test_gated_calls_are_decided_in_any_order_across_a_restart(own):
    own.worker("-P", "threads", "-c", "1")
    run = own.start(batch(*(call("gated", tag=tag) for tag in "abc"), call("write", tag="free")), "Done.")
    a, b, c = pending(run, 3)
    reaches(run, "waiting")
    assert (a.name, a.arguments, own.ledger) == ("gated", {"tag": "a"}, ["start free", "end free"])
    run.approve(c.id, by="ann")
    run.deny(a.id, reason="Too dear.")
    until(lambda: run.calls()[2].state == "done")
    own.restart_everything()
    run.approve(c.id)
    with pytest.raises(Conflict, match="approved by ann"):
        run.deny(c.id)
    run.approve(b.id)
    denied, *ran = own.finish(run).outputs
    assert "denied" in denied and "Too dear." in denied and ran == ["b", "c", "free"]
    assert sorted(entry for entry in own.ledger if "start" in entry) == ["start b", "start c", "start free"]
    [decision] = run.calls()[2].decisions
    assert (decision.by, decision.at >= run.info().created) == ("ann", True)


def test_a_predicate_sees_validated_arguments_and_a_stranger_cannot_decide(fleet):
    run = fleet.start(
        batch(call("refund", amount="5"), call("refund", amount="500"), call("refund", amount="x")), "Done."
    )
    [gated] = pending(run)
    with pytest.raises(NotFound):
        fleet.start("Other.").approve(gated.id)
    run.approve(gated.id)
    assert fleet.finish(run).outputs[:2] == ["refunded 5", "refunded 500"]


def test_sleeps_deferred_calls_and_messages_outlast_a_restart(own):
    own.worker()
    wake = datetime.now(UTC) + timedelta(seconds=3)
    calls = [
        call("sleep", seconds=1),
        call("sleep", until=wake.isoformat()),
        call("webhook"),
        call("webhook", deadline=0.5),
    ]
    run = own.start(batch(*calls), "Done.")
    until(lambda: len(made := run.calls()) == 4 and all(c.state in ("waiting", "done") for c in made))
    run.send("One more thing.")
    own.restart_everything()
    run.complete(run.calls()[2].id, {"paid": True})
    request = own.finish(run)
    assert datetime.now(UTC) >= wake
    assert request.outputs[:3] == ["The wait is over.", "The wait is over.", {"paid": True}]
    assert "no outcome arrived" in request.outputs[3] and request.text == "One more thing."
    with pytest.raises(Conflict):
        run.complete(run.calls()[2].id, "something else")


def test_a_message_sent_during_the_last_reply_is_answered_once(fleet):
    released = []
    run = fleet.start(
        Reply("First.", hold=lambda: released), lambda t: f"Heard: {t.text}", lambda t: f"Heard: {t.text}"
    )
    until(lambda: fleet.requests(run))
    run.send("Wait.")
    released.append(True)
    assert run.result(PATIENCE) == "Heard: Wait."
    run.send("Again.")
    assert run.result(PATIENCE) == "Heard: Again."
    assert str(run.messages()).count("'Wait.'") == 1


def test_cancel_reaches_every_kind_of_call_and_leaves_a_history_that_goes_on(own):
    own.worker()
    child = own.script(call("attentive", tag="child"))
    calls = [
        call("echo", value=1),
        call("nap", seconds=999, tag="n"),
        call("attentive", tag="a"),
        call("gated", tag="g"),
    ]
    run = own.start(batch(*calls, call("helper", prompt=child)), "Back.")
    own.noted("start a", "start child")
    until(
        lambda: [made.state for made in run.calls()] == ["done", "running", "running", "waiting", "waiting"]
    )
    run.cancel()
    own.noted("cancelled n", "told a", "told child")
    with pytest.raises(RunCancelled):
        run.result(0)
    assert [sub.status for sub in run.children()] == ["cancelled"]
    assert run.messages()[-1]["content"][0]["type"] == "tool_result"
    own.restart_everything()
    run.send("Go on.")
    kept, napping, attentive, gated, _ = own.finish(run).outputs
    assert kept == 1 and "did not finish" in napping and "unknown" in attentive and "never started" in gated


def test_cancel_stops_the_stream_and_drops_queued_calls(own):
    own.worker("-c", "1")
    streaming = own.start(Reply("Endless", hold=lambda: False))
    queued = own.start(batch(call("attentive", tag="a"), call("write", tag="b")))
    own.noted("start a")
    streaming.cancel()
    queued.cancel()
    until(lambda: own.claude.open_streams == 0)
    own.answer(call("echo"))
    assert "start b" not in own.ledger


def test_one_stuck_call_can_be_cancelled_alone(fleet):
    run = fleet.start(batch(call("nap", seconds=999), call("echo", value=1)), "Done.")
    run.cancel(until(run.calls)[0].id)
    stuck, other = fleet.finish(run).outputs
    assert "cancelled" in stuck and other == 1


def test_a_budget_counts_sub_agents_pauses_and_resumes_after_a_restart(own):
    own.worker()
    child = own.script(call("echo"), call("echo"), call("echo"), "Child done.")
    run = own.start(call("helper", prompt=child), "Done.", agent="thrifty")
    with pytest.raises(RunPaused, match="turns=3"):
        run.result(PATIENCE)
    assert run.usage.turns == 3
    own.restart_everything()
    run.resume(Budget(turns=10))
    assert (own.finish(run).results, run.usage.turns) == (["Child done."], 6)


def test_budgets_in_dollars_and_tokens_and_the_default(fleet):
    run = fleet.start(lambda _: call("echo"), agent="cheap")
    with pytest.raises(RunPaused, match=r"usd=0\.001"):
        run.result(PATIENCE)
    assert run.info().budget == {"usd": 0.001, "tokens": 50_000_000, "turns": 1000}
    run.resume(Budget(usd=100, tokens=run.usage.tokens + 3000))
    with pytest.raises(RunPaused, match="tokens="):
        run.result(PATIENCE)


def test_one_slot_finishes_a_tree_and_depth_is_bounded(own):
    def delegate(transcript):
        below = transcript.body["tools"][0]["name"]
        return call(below, prompt=transcript.prompt) if transcript.turn == 0 else f"<{transcript.results[0]}"

    own.worker("-P", "solo")
    answer = own.start(delegate, agent="nested").result(PATIENCE)
    assert answer.startswith("<" * 9 + "Sub-agents nest at most 8 deep")


def test_a_batch_fans_out_to_hundreds_of_sub_agents(fleet):
    prompts = [fleet.script(call("echo", value=n), lambda t: f"got {t.results[0]}") for n in range(200)]
    assert fleet.answer(batch(*(call("helper", prompt=p) for p in prompts))).outputs == [
        f"got {n}" for n in range(200)
    ]


def test_a_sub_agents_approval_shows_on_its_parent_and_its_failure_is_one_item(fleet):
    asking, refusing = (
        fleet.script(call("gated", tag=unique()), "Approved."),
        fleet.script(Reply("", "refusal")),
    )
    run = fleet.start(
        batch(call("helper", prompt=asking), call("helper", prompt=refusing)), "Done.", context={"a": 1}
    )
    reaches(run, "waiting")
    run.approve(pending(run)[0].id)
    approved, refused = fleet.finish(run).outputs
    assert approved == "Approved." and "failed" in refused


def test_a_typed_answer_is_validated_and_corrected(own):
    own.worker()
    run = own.start('{"title": "A", "score": 11}', '{"title": "A", "score": 9}', agent="reporter")
    assert "score" in own.finish(run).text
    assert own.requests(run)[0].body["output_config"]["format"]["type"] == "json_schema"
    own.restart_everything()
    assert own.app.run(run.id).result() == Report(title="A", score=9)
    with pytest.raises(RunFailed, match="output type"):
        own.start(lambda _: "Not JSON.", agent="reporter").result(PATIENCE)


def test_events_have_no_gap_or_repeat_across_reconnects_and_a_restart(own):
    own.worker()
    run = own.start(Reply(["Some text that streams.", call("attentive", tag="a")], seconds=0.2), "Done.")
    seen = []
    while not seen or seen[-1].type != "call_progress":
        seen.append(next(run.events(after=seen[-1].id if seen else None)))
    following = run.events(after=seen[-1].id)
    own.restart_everything()
    seen += following
    assert seen == list(run.events()) and seen[-1].status == "done"
    assert [event.id for event in seen] == list(range(1, len(seen) + 1))
    assert [event.type for event in seen if event.type not in ("text", "status")] == (
        "reply call_queued call_started call_progress call_ended reply".split()
    )
    assert "".join(event.text for event in seen if event.type == "text") == "Some text that streams.Done."


def test_a_signature_is_called_when_a_run_needs_a_person_and_when_it_ends(own):
    own.worker()
    run = own.start(call("gated", tag="g"), "Done.", agent="noisy")
    own.noted(f"notice {run.id} waiting")
    own.restart_everything()
    run.approve(pending(run)[0].id)
    own.noted(f"notice {run.id} done")


def test_a_signature_starts_one_run_however_often_it_is_delivered(own):
    prompt = own.script("Done.")
    for _ in range(3):
        own.shop.clerk.signature(prompt).apply_async(task_id="nightly", countdown=0.2)
    own.redis.kill()
    own.redis.start()
    own.worker()
    [run] = until(own.app.runs)
    assert (run.id, run.result(PATIENCE), len(own.claude.requests)) == ("nightly", "Done.", 1)


def test_a_chain_hands_its_result_to_the_agent(fleet):
    prompt = fleet.script(fleet.script("Chained."))
    last = (fleet.shop.clerk.s(prompt) | fleet.shop.reader.s()).apply_async()
    until(lambda: last.id in [run.id for run in fleet.app.runs(agent="reader")])
    assert fleet.app.run(last.id).result(PATIENCE) == "Chained."


def test_a_fault_inside_a_turn_is_bounded_and_counted_and_its_message_is_not_logged(own):
    worker = own.worker()
    run = own.start('{"title": "private", "score": 1}', agent="reporter")
    with pytest.raises(RunFailed, match="KeyError"):
        run.result(PATIENCE)
    assert run.usage.turns == 4 and "look_up" in worker.log and "private" not in worker.log


def test_times_far_off_leave_the_run_readable(fleet):
    run = fleet.start(
        batch(
            call("sleep", until="9999-01-01T00:00:00Z"),
            call("webhook", deadline=1e300),
            call("sleep", until="0001-01-02T00:00:00Z"),
        )
    )
    until(lambda: [made.state for made in run.calls()] == ["waiting", "waiting", "done"])
    assert len(run.pending()) == 1 and len(fleet.why(run)) == 2


def test_a_decision_that_arrives_again_does_not_answer_the_next_question(fleet):
    tag = unique()
    run = fleet.start(call("pay", tag=tag, gate=tag), "Done.")
    [first] = pending(run)
    run.approve(first.id, by="ann")
    [second] = until(lambda: [asked for asked in run.pending() if asked.why == "lost"])
    run.approve(first.id, by="ann")
    with pytest.raises(Conflict, match="approved by ann"):
        run.deny(first.id)
    assert run.pending() == [second]
    assert [event.call_id for event in run.events(follow=False) if event.type == "call_waiting"] == [
        first.id,
        second.id,
    ]
    fleet.open(tag)
    for _ in range(2):
        run.approve(second.id)
    fleet.finish(run)
    assert fleet.ledger.count(f"start {tag}") == 2
    assert [decision.question for decision in run.calls()[0].decisions] == [1, 2]


def test_a_sub_agents_approval_arrives_in_its_parents_events(fleet):
    run = fleet.start(call("helper", prompt=fleet.script(call("gated", tag=unique()), "Approved.")), "Done.")
    asked_by = []
    for event in run.events():
        if event.type == "call_waiting" and event.why == "approval":
            asked_by.append((event.sub_agent, event.sub_run))
            run.approve(event.call_id)
    assert asked_by == [("helper", run.children()[0].id)] and run.result(0) == "Done."


def test_turns_never_overshoot_and_no_sub_agent_starts_that_the_budget_cannot_pay(fleet):
    child = fleet.script(Reply("Helped.", seconds=0.05))
    run = fleet.start(batch(*[call("helper", prompt=child)] * 100), "Done.", agent="thrifty")
    for turns in (3, 40):
        reaches(run, "paused")
        asked = sum(request.prompt == child for request in list(fleet.claude.requests))
        assert (run.usage.turns, asked, len(run.children())) == (turns, turns - 1, turns - 1)
        run.resume(Budget(turns=40 if turns == 3 else 200))
    assert (fleet.finish(run).outputs, run.usage.turns) == (["Helped."] * 100, 102)


def test_tokens_overshoot_by_at_most_one_turn_when_turns_are_alike(fleet):
    child = fleet.script(Reply("Helped.", seconds=0.05))
    run = fleet.start(
        call("helper", prompt=child),
        call("echo"),
        batch(*[call("helper", prompt=child)] * 100),
        "Done.",
        agent="thrifty",
    )
    reaches(run, "paused")
    run.resume(Budget(turns=999, tokens=60_000))
    with pytest.raises(RunPaused, match="tokens="):
        run.result(PATIENCE)
    until(lambda: {sub.status for sub in run.children()} <= {"done", "paused"})
    assert 60_000 <= run.usage.tokens < 60_000 + max(sub.usage.tokens for sub in run.children())


@pytest.mark.parametrize("deploy", ["SHOP_WITHDRAWS", "SHOP_REMOVES"])
def test_a_tool_that_a_deploy_took_from_the_agent_no_longer_runs(own, deploy):
    old = own.worker()
    run = own.start(call("gated", tag="approved before"), call("write", tag="w"), "Done.")
    [asked] = pending(run)
    old.kill()
    own.worker(
        env={"SHOP_WITHDRAWS": "gated", deploy: "write" if deploy == "SHOP_REMOVES" else "gated write"}
    )
    run.approve(asked.id)
    own.finish(run)
    assert ["withdrawn" in made.error for made in run.calls()] == [True, True] and own.ledger == []


def test_a_run_keeps_its_model_and_parameters_but_stores_no_token(own):
    servers = [
        {"type": "url", "name": "crm", "url": "https://crm.example", "authorization_token": "secret-token"}
    ]
    (own.folder / "deployed.py").write_text(
        "from celeriac import Celeriac\napp = Celeriac('shop')\n"
        f"app.agent('a', model='claude-haiku-5-5', max_tokens=7, mcp_servers={servers!r})"
    )
    agent = own.app.agent("a", model="claude-sonnet-5-6", max_tokens=900, mcp_servers=servers)
    run = agent.start(own.script("Done."))
    own.spec = "deployed:app"
    own.worker()
    run.result(PATIENCE)
    body = own.claude.requests[0].body
    assert (body["model"], body["max_tokens"], body["mcp_servers"]) == ("claude-sonnet-5-6", 900, servers)
    assert "secret-token" not in run.export()


def test_an_answer_of_an_earlier_type_raises_our_error_and_a_childs_answer_is_typed(celeriac_harness):
    app = Celeriac()
    lead = app.agent("lead", tools=[app.agent("judge", output=Report)])
    answer = '{"title": "A", "score": 1}'
    harness = celeriac_harness(
        app, lambda t: answer if t.turn or t.prompt == "Judge." else call("judge", prompt="Judge.")
    )
    run = lead.start("Go.")
    run.result(PATIENCE)
    [child] = run.children()
    assert child.result() == Report(title="A", score=1)
    later = Celeriac(url=harness.app.binding.locate().url)
    later.agent("judge", output=pydantic.create_model("Longer", __base__=Report, author=(str, ...)))
    with pytest.raises(DefinitionError, match="author: Field required"):
        later.run(child.id).result()
    later.binding.disconnect()
