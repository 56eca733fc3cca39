"""Less waiting on the model: `each`, and calls that start while the reply streams."""

import pytest

from celeriac.testing import Error, Reply, batch, call
from support.fleet import PATIENCE, pending, unique, until


def each(tool, argument, arguments=None, **source):
    return {"name": tool, "arguments": arguments, "each": {"argument": argument, **source}}


def test_each_expands_values_beside_shared_arguments_and_labels_its_items(fleet):
    [[good, bad]] = fleet.answer(
        batch(each("typed", "numbers", {"text": "shared"}, values=[[1], "x"]))
    ).outputs
    assert good == {"tool_name": "typed", "value": [1], "output": [[1], "shared", "NoneType", "a"]}
    assert bad["value"] == "x" and "Invalid arguments" in bad["error"]


@pytest.mark.parametrize("source", ["odd", "r1-0"])
def test_each_takes_its_values_from_a_stored_result(fleet, source):
    run = fleet.start(
        call("odd", name="files"), batch(each("echo", "value", pointer="/files", **{"from": source})), "Done."
    )
    assert [item["output"] for item in fleet.finish(run).outputs[0]] == ["a.py", "b.py", "c.py"]


def test_a_wrong_reference_or_pointer_lists_the_right_ones(fleet):
    wrong = [
        each("echo", "value", **{"from": "ls"}),
        each("echo", "value", pointer="/dirs", **{"from": "odd"}),
    ]
    reference, pointer = fleet.finish(fleet.start(call("odd", name="files"), batch(*wrong), "Done.")).outputs
    assert "odd (r1-0)" in reference and "['files']" in pointer


def test_each_value_is_gated_by_itself(fleet):
    run = fleet.start(batch(each("refund", "amount", values=[5, 500])), "Done.")
    [gated] = pending(run)
    assert gated.arguments == {"amount": 500}
    run.approve(gated.id)
    assert [item["output"] for item in fleet.finish(run).outputs[0]] == ["refunded 5", "refunded 500"]


@pytest.mark.parametrize(
    "form",
    [batch, lambda *calls: list(calls), lambda *calls: batch(batch(*calls))],
    ids=["batch", "native", "nested"],
)
def test_only_plain_read_only_calls_ahead_of_any_write_start_early(fleet, form):
    tools = ["gated_read", "keyed", "read", "write", "read"]
    tags, released = [unique() for _ in tools], []
    reply = form(*(call(tool, tag=tag) for tool, tag in zip(tools, tags, strict=True)))
    run = fleet.start(Reply(reply, hold=lambda: released, delta_size=7), "Done.")
    fleet.noted(f"end {tags[2]}")
    fleet.start(call("nap", seconds=0.2), "Time for others to start, if they were going to.").result(PATIENCE)
    assert [tag for tag in tags if f"start {tag}" in fleet.ledger] == [tags[2]]
    released.append(True)
    run.approve(pending(run)[0].id)
    fleet.finish(run)
    assert [made.output for made in run.calls()] == tags
    assert fleet.ledger.count(f"start {tags[2]}") == 1


def test_a_call_starts_before_the_rest_of_its_batch_is_written(fleet):
    tag = unique()
    run = fleet.start(Reply(batch(call("read", tag=tag), call("echo", value="x" * 100_000)), seconds=1000))
    fleet.noted(f"end {tag}")
    run.cancel()
    assert run.calls() == []


def test_early_results_go_with_a_discarded_reply(fleet):
    tag = unique()
    broken = Reply(
        batch(call("read", tag=tag)), hold=lambda: f"end {tag}" in fleet.ledger, breaks_with=Error()
    )
    run = fleet.start(lambda t: broken if t.attempt == 1 else batch(call("echo", value="second")), "Done.")
    assert fleet.finish(run).outputs == ["second"]
    assert [made.name for made in run.calls()] == ["echo"]
    until(lambda: not fleet.claude.open_streams)
