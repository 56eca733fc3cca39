"""What a chat needs: richer events, repeatable messages, interrupting, and approval with an edit."""

import json
import threading

import pytest

from celeriac import Budget, Celeriac, Conflict, Context, InvalidInput, NotFound
from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, pending, reaches, unique, until


def seen(run, kind):
    return [event for event in run.events(follow=False) if event.type == kind]


def test_events_carry_thinking_citations_server_tools_and_arguments(fleet):
    source = {
        "type": "web_search_result_location",
        "url": "https://example.org",
        "title": "T",
        "cited_text": "c",
        "encrypted_index": "i",
    }
    blocks = [
        {"type": "thinking", "thinking": "Let me see."},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "text", "text": "Found.", "citations": [source]},
        call("echo", value=4),
    ]
    run = fleet.start(Reply(blocks, delta_size=3), "Done.", agent="coder")
    run.result(PATIENCE)
    assert "".join(event.text for event in seen(run, "thinking")) == "Let me see."
    assert [(e.name, e.arguments, e.done) for e in seen(run, "server_tool")] == [
        ("web_search", {"query": "q"}, False),
        ("web_search", None, True),
    ]
    assert ([e.citation for e in seen(run, "citation")], seen(run, "call_queued")[0].arguments) == (
        [source],
        {"value": 4},
    )


def test_sub_agents_events_come_on_request_within_their_calls(fleet):
    run = fleet.start(
        call("helper", prompt=fleet.script(call("echo"), Reply("Helped.", seconds=0.2))), "Done."
    )
    live = list(run.events(sub_agents=True))
    [child] = run.children()
    for events in (live, list(run.events(sub_agents=True))):
        assert [e for e in events if not e.run_id] == list(run.events())
        below = [at for at, e in enumerate(events) if e.run_id == child.id]
        assert [events[at].type for at in below] == [e.type for e in child.events()]
        assert below[-1] < [(e.type, e.run_id) for e in events].index(("call_ended", None))
        assert [e.id for e in events] == sorted(e.id for e in events)


def test_a_message_with_the_same_id_is_sent_once(fleet):
    run = fleet.start("One.", "Two.")
    run.result(PATIENCE)
    for _ in range(2):
        run.send("More.", id="m1")
        assert run.result(PATIENCE) == "Two."
    assert len(run.messages()) == 4


def test_an_interrupt_keeps_the_text_that_was_seen_and_drops_the_replys_calls(fleet):
    tag = unique()
    said = 'Once "upon" a/time é 😀'
    endless = Reply([said, call("write", tag=tag)], hold=lambda: False, delta_size=4)
    run = fleet.start(call("echo"), endless, lambda t: t.text)
    until(lambda: "".join(event.text for event in seen(run, "text")) == said)
    run.send("Shorter.", interrupt=True)
    assert run.result(PATIENCE) == "Shorter." and f"start {tag}" not in fleet.ledger
    assert run.messages()[3] == {"role": "assistant", "content": [{"type": "text", "text": said}]}
    assert [e.stop_reason for e in seen(run, "reply")] == ["tool_use", "interrupted", "end_turn"]
    assert not seen(run, "discarded") and run.fork().result(PATIENCE) == "Shorter."


def test_an_interrupt_before_any_text_asks_again_with_the_message(fleet):
    run = fleet.start(lambda t: t.text if t.text == "Now." else Reply(call("echo"), hold=lambda: False))
    until(lambda: fleet.requests(run))
    run.send("Now.", interrupt=True)
    assert run.result(PATIENCE) == "Now."


def test_an_interrupt_ends_calls_that_wait_and_lets_a_side_effect_finish(fleet):
    tag = unique()
    calls = call("gated", tag="no"), call("sleep", seconds=999), call("write", tag=tag, gate=tag)
    run = fleet.start(batch(*calls), lambda t: t.text)
    fleet.noted(f"start {tag}")
    pending(run)
    run.send("Never mind.", interrupt=True)
    assert run.pending() == []
    fleet.open(tag)
    assert run.result(PATIENCE) == "Never mind."
    assert [made.failure or made.output for made in run.calls()] == ["cancelled", "cancelled", tag]


def test_an_edit_is_checked_recorded_and_told_to_claude(fleet):
    run = fleet.start(call("refund", amount=500), "Done.")
    [asked] = pending(run)
    with pytest.raises(InvalidInput, match="amount"):
        run.approve(asked.id, arguments={"amount": "half"})
    for _ in range(2):
        run.approve(asked.id, arguments={"amount": 250}, by="ann")
    with pytest.raises(Conflict, match="approved by ann"):
        run.approve(asked.id, arguments={"amount": 1})
    assert "changed this call's arguments" in fleet.finish(run).results[0]
    [made] = run.calls()
    assert made.arguments == json.loads(made.decisions[0].edit) == {"amount": 250} and "250" in str(
        made.output
    )


def test_an_interrupt_lets_a_sub_agents_side_effect_finish_and_then_stops_it(fleet):
    tag = unique()
    inner = fleet.script(batch(call("write", tag=tag, gate=tag), call("gated", tag="no")), "Unwanted.")
    run = fleet.start(call("helper", prompt=inner), lambda t: t.text)
    fleet.noted(f"start {tag}")
    run.send("Never mind.", interrupt=True)
    fleet.open(tag)
    assert run.result(PATIENCE) == "Never mind."
    [child] = run.children()
    assert run.calls()[0].failure == "cancelled"
    assert (child.status, [made.failure or made.output for made in child.calls()]) == (
        "cancelled",
        [tag, "cancelled"],
    )


@pytest.mark.parametrize("then", ["defers", "fails"])
def test_a_call_that_an_interrupt_has_spared_neither_waits_nor_retries(celeriac_harness, then):
    app, began, go = Celeriac(), [], threading.Event()

    @app.tool(idempotent=True, retries=3)
    def act(context: Context) -> str:
        began.append(context.attempt)
        go.wait(PATIENCE)
        return context.defer() if then == "defers" else 1 / 0

    agent = app.agent("agent", tools=[act])
    celeriac_harness(app, [call("act"), lambda t: t.text])
    run = agent.start("Go.")
    until(lambda: began)
    run.send("Stop.", interrupt=True)
    go.set()
    assert (run.result(PATIENCE), began) == ("Stop.", [1])


def test_a_request_that_is_cut_before_its_reply_begins_counts_as_a_turn(celeriac_harness):
    app, go = Celeriac(), threading.Event()
    agent = app.agent("agent", budget=Budget(turns=1))
    harness = celeriac_harness(app, lambda t: go.wait(PATIENCE) and "Late.")
    run = agent.start("Go.", tenant="acme")
    until(lambda: harness.claude.requests)
    run.send("Again.", interrupt=True)
    go.set()
    reaches(run, "paused")
    assert run.usage.turns == app.usage(tenant="acme").total.turns == len(harness.claude.requests) == 1


def test_a_reader_does_not_pass_on_to_another_run_with_the_same_id(fleet):
    first = fleet.start("One.", id=unique(), tenant="a")
    first.result(PATIENCE)
    stream = first.events(forever=True)
    assert [next(stream).type for _ in range(4)][-1] == "status"
    first.delete()
    fleet.start(call("echo"), "Theirs.", id=first.id, tenant="b").result(PATIENCE)
    for read in (lambda: next(stream), first.result, first.messages, first.calls):
        with pytest.raises(NotFound, match="another has its id"):
            read()
