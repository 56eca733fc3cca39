"""Long conversations go on, whatever the model and the platform can do."""

import json

import pytest

from celeriac import File, RunFailed
from celeriac.testing import Error, Reply, batch, call
from support import values
from support.fleet import PATIENCE, Fleet, until


def summaries(messages):
    return json.dumps(messages).count("<scripted-summary>")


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


def test_a_run_compacts_before_the_limit_on_pdf_pages(fleet):
    run = fleet.start(lambda t: call("odd", name="long_pdf") if t.turn < 7 else "Done.")
    assert run.result(PATIENCE) == "Done."
    assert sum("compaction" in request.body for request in fleet.requests(run)) == 1


def test_a_run_compacts_before_the_limit_on_bytes(fleet):
    run = fleet.start(lambda t: batch(*[call("odd", name="full_png")] * 5) if t.turn < 4 else "Done.")
    assert run.result(PATIENCE) == "Done."
    assert any("compaction" in request.body for request in fleet.requests(run))
    assert max(int(request.headers["Content-Length"]) for request in fleet.requests(run)) < 20_000_000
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


def long_script(transcript):
    """It can finish only if it always sees the newest round."""
    assert not transcript.turn or transcript.results[0].endswith("NEEDLE")
    return call("big", size=15_000) if transcript.turn < 9 else "Done."


@pytest.mark.parametrize("agent", ["reader", "elder"])
def test_a_prefix_that_fits_is_summarized_and_the_newest_round_is_kept(tmp_path, agent):
    with Fleet(tmp_path, window=14_000) as fleet:
        fleet.worker()
        run = fleet.start(long_script, agent=agent)
        assert run.result(PATIENCE) == "Done." and fleet.claude.rejected == []
        assert summaries(run.messages()) >= 2 and len(run.calls()) == 9
        assert "summary" not in "".join(event.text for event in run.events() if event.type == "text")
        assert any("compaction" in request.body for request in fleet.claude.requests) == (agent == "reader")
        assert fleet.finish(run) and run.fork(turn=7).result(PATIENCE) == "Done."


@pytest.mark.parametrize("agent", ["reader", "elder"])
@pytest.mark.parametrize(
    "answer",
    [Reply([], "end_turn"), Reply("No.", "refusal"), Error(400, "invalid_request_error", "No.")],
    ids=["missing", "declined", "refused"],
)
def test_with_no_summary_to_be_had_the_oldest_part_is_dropped(tmp_path, agent, answer):
    with Fleet(tmp_path, window=14_000) as fleet:
        turns = iter([*[call("big", size=15_000)] * 6, "Done."])
        fleet.claude.script, fleet.claude.summarize = lambda t: next(turns), lambda t: answer
        fleet.worker()
        assert getattr(fleet.shop, agent).start("The task.").result(PATIENCE) == "Done."
        last = fleet.claude.requests[-1]
        assert last.prompt.endswith("The task.") and last.results[0].endswith("NEEDLE")
        asked = [json.dumps(r.body.get("compaction") or r.text) for r in fleet.claude.requests]
        assert any("Call no tool" in text for text in asked) and fleet.claude.rejected == []


def test_a_summary_that_was_only_a_precaution_is_done_without(own):
    own.claude.summarize = lambda t: Reply([], "end_turn")
    own.worker()
    run = own.start(lambda t: batch(*[call("odd", name="small_png")] * 20) if t.turn < 7 else "Done.")
    assert run.result(PATIENCE) == "Done."
    assert sum("compaction" in request.body for request in own.requests(run)) == 1


def test_what_is_too_long_by_itself_is_cut_or_refused_and_the_run_goes_on(tmp_path):
    with Fleet(tmp_path, window=14_000) as fleet:
        fleet.worker()
        run = fleet.start(
            call("big", size=90_000), lambda t: t.results[0][-30:], "Still here.", agent="reader"
        )
        assert "use read_result" in run.result(PATIENCE)
        run.send("x" * 100_000)
        with pytest.raises(RunFailed, match="Send a shorter one"):
            run.result(PATIENCE)
        run.send("Hello?")
        assert run.result(PATIENCE) == "Still here." and fleet.claude.rejected == []


def dislikes_images(transcript):
    if '"image"' in json.dumps(transcript.messages):
        return Error(400, "invalid_request_error", "Could not process image")
    return call("odd", name="small_png") if transcript.text == "Draw." else f"Turn {transcript.turn}."


def test_an_attachment_that_the_api_refuses_costs_only_its_message(fleet):
    run = fleet.start(dislikes_images)
    run.result(PATIENCE)
    run.send(["Look.", File(values.png(4, 4))])
    with pytest.raises(RunFailed, match="Could not process image"):
        run.result(PATIENCE)
    run.send("Draw.")
    assert run.result(PATIENCE) == "Turn 2."
    assert json.dumps(run.messages()).count('"image"') == 2
    assert "left out" in json.dumps(fleet.requests(run)[-1].tool_results)


def test_so_does_one_that_it_took_before(fleet):
    gone = Error(400, "invalid_request_error", "messages.0.content.1.image: Unable to download the file.")
    prompt = fleet.script(lambda t: gone if t.turn and "cat.png" in str(t.messages) else "Fine.")
    fleet.scripts[f"{prompt}\n[An attachment was left out here, because the API refused it.]"] = lambda t: (
        "Still."
    )
    run = fleet.shop.clerk.start(
        [prompt, {"type": "image", "source": {"type": "url", "url": "https://x.test/cat.png"}}]
    )
    run.result(PATIENCE)
    run.send("And now?")
    assert run.result(PATIENCE) == "Still."
