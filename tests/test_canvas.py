"""`agent.s()` as a step among the user's own tasks, on their result backend."""

import pytest
from celery import chord, group

from celeriac import RunCancelled, RunFailed
from celeriac.testing import Error, call
from support.fleet import PATIENCE, pending, reaches, until
from test_attached import attach


@pytest.fixture
def canvas(own):
    own.celery = attach(own, own.url, own.url)
    own.asker, own.counter = own.app.registry.agents["asker"], own.app.registry.agents["counter"]
    own.keep, own.alarm = own.celery.tasks["keep"], own.celery.tasks["alarm"]
    yield own
    # Or else a result that is collected once its Redis is gone would block a thread to unsubscribe.
    own.celery.backend.result_consumer.cancel_for = lambda task_id: None


def run_of(fleet, task_id):
    until(lambda: task_id in [run.id for run in fleet.app.runs()])
    return fleet.app.run(task_id)


@pytest.mark.parametrize("stock", [True, False], ids=["celery worker", "celeriac worker"])
def test_chains_groups_chords_and_links_get_the_answer(canvas, stock):
    worker = canvas.worker("-c", "1", "-l", "info", stock=stock)
    ask, keep, script = canvas.asker.s, canvas.keep.s, canvas.script
    assert (keep(script(script("Third."))) | ask() | ask() | keep()).delay().get(PATIENCE) == "Third."
    assert group(ask(script("A")), canvas.counter.s(script('{"value": [1]}'))).delay().get(PATIENCE) == [
        "A",
        [1],
    ]
    assert chord([ask(script("B")), keep("x"), ask(script("C"))], keep()).delay().get(PATIENCE) == [
        "B",
        "x",
        "C",
    ]
    canvas.scripts['["D","E"]'] = ["a-private-answer"]
    assert chord([ask(script("D")), ask(script("E"))], ask()).delay().get(PATIENCE) == "a-private-answer"
    ask(script("Linked.")).apply_async(link=keep())
    canvas.noted("kept Linked.")
    assert "a-private-answer" not in worker.log


def test_a_run_that_fails_or_is_cancelled_fails_its_task_and_a_revoke_cancels_the_run(canvas):
    canvas.worker("-c", "1")
    ask, broken = canvas.asker.s, canvas.script(Error(400, "invalid_request_error", "No."))
    sent = ask(broken).apply_async(link=canvas.keep.s(), link_error=canvas.alarm.s())
    with pytest.raises(RunFailed, match=r"No\."):
        sent.get(PATIENCE)
    canvas.noted(f"alarm RunFailed {sent.id}")
    with pytest.raises(Exception, match=r"No\."):
        chord([ask(broken), ask(canvas.script("Fine."))], canvas.keep.s()).delay().get(PATIENCE)

    deleted, revoked = (ask(canvas.script(call("gated", tag="x"))).delay() for _ in range(2))
    for task in (deleted, revoked):
        pending(run_of(canvas, task.id))
    run_of(canvas, deleted.id).delete()
    with pytest.raises(RunCancelled):
        deleted.get(PATIENCE)
    revoked.revoke()
    reaches(run_of(canvas, revoked.id), "cancelled")
    assert not any(entry.startswith("kept") for entry in canvas.ledger)


def test_a_chain_holds_no_slot_and_goes_on_once_after_everything_was_killed(canvas):
    canvas.worker("-c", "1")
    steps = [canvas.asker.s(canvas.script(call("gated", tag="x"), f"Answer {n}")) for n in range(5)]
    for number, step in enumerate(steps):
        (step.set(task_id=f"run{number}") | canvas.keep.s()).delay()
    runs = [run_of(canvas, f"run{number}") for number in range(5)]
    asked = [pending(run)[0] for run in runs]
    assert canvas.keep.delay("free").get(PATIENCE) == "free"
    canvas.restart_everything()
    for run, question in zip(runs, asked, strict=True):
        run.approve(question.id)
    kept = [f"kept Answer {n}" for n in range(5)]
    canvas.noted(*kept)
    canvas.scripts[runs[0].info().prompt] = lambda t: "Again."
    runs[0].send("And again?")
    until(lambda: len(canvas.redis.client.keys("*:round:*")) == 5 * 3 + 1)
    assert sorted(entry for entry in canvas.ledger if "Answer" in entry) == kept


def test_the_private_app_gives_answers_once_it_has_a_result_backend(own):
    own.env["CELERY_RESULT_BACKEND"] = own.app.celery.conf.result_backend = f"file://{own.folder}"
    own.worker()
    assert own.shop.reader.s(own.script("Kept.")).delay().get(PATIENCE) == "Kept."
