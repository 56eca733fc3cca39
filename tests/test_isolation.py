"""One run cannot hurt another, and a run that is not moving says why."""

import contextlib
import json
import socket
import threading
import time

import pytest

from celeriac import CeleriacError, InvalidInput, NotFound, RunFailed, RunPaused
from celeriac.testing import Error, Reply, batch, call
from support.fleet import PATIENCE, Fleet, pending, reaches, until
from support.servers import DURABLE, free_port


def says(run, words):
    """In its reason, and in an event."""
    until(lambda: words in (run.reason or ""))
    assert any(event.type == "status" and words in (event.reason or "") for event in run.events(follow=False))


def test_a_run_that_no_worker_can_take_says_so_and_then_no_more(own):
    run = own.start(call("gated", tag="g"), "Done.")
    says(run, "no worker on queue turns")
    assert "no worker on queue turns" in own.cli("show", run.id)
    with pytest.raises(TimeoutError, match="no worker on queue turns"):
        run.result(0)
    own.worker()
    says(run, "waits for an approval")
    run.approve(pending(run)[0].id)
    assert (run.result(PATIENCE), run.reason) == ("Done.", None)


def test_a_run_of_an_agent_that_no_worker_has_says_so(fleet):
    run = fleet.app.agent("unheard_of").start("Hello.")
    says(run, "has 'unheard_of' yet")
    run.cancel()


def test_a_spell_of_overload_leaves_an_event_even_if_nobody_looks(fleet):
    run = fleet.start(lambda t: Error(headers={"retry-after": "0.05"}) if t.attempt < 6 else "Done.")
    until(lambda: len(fleet.requests(run)) == 6)
    reasons = [event.reason for event in run.events() if event.type == "status"]
    assert reasons == [None, "clerk: the API answered overloaded_error", None]


def test_a_parent_passes_on_why_its_sub_agent_is_stuck(own):
    own.worker("-Q", "turns")
    says(
        own.start(call("helper", prompt=own.script(call("on_gpu", tag="g")))),
        "on_gpu: no worker on queue gpu",
    )


def test_a_turn_that_kills_its_workers_pauses_its_run_and_spares_the_others(own):
    fatal = own.start(lambda t: Reply("Fatal.", hold=lambda: t.attempt > 4))
    for count in range(1, 5):
        doomed = own.worker()
        until(lambda count=count: len(own.requests(fatal)) == count)
        doomed.kill()
    own.worker()
    with pytest.raises(RunPaused, match="died each of the 4 times"):
        fatal.result(PATIENCE)
    assert own.start("Spared.").result(PATIENCE) == "Spared."
    fatal.resume()
    assert fatal.result(PATIENCE) == "Fatal."


def test_a_write_that_redis_always_refuses_fails_only_its_call(tmp_path):
    with Fleet(tmp_path, (*DURABLE, "--proto-max-bulk-len", "1mb")) as fleet:
        fleet.worker()
        refused, fine = fleet.answer(batch(call("big", size=2_000_000), call("echo", value=1))).outputs
        assert "did run" in refused and "proto-max-bulk-len" in refused and fine == 1
        with pytest.raises(CeleriacError, match="proto-max-bulk-len"):
            fleet.shop.clerk.start("x" * 2_000_000)
        with pytest.raises(RunFailed, match="proto-max-bulk-len"):
            fleet.start("x" * 2_000_000).result(PATIENCE)


@contextlib.contextmanager
def slow_link(port, bytes_a_second, sent):
    """Yields a URL by which writes reach that port slowly."""

    def pump(source, sink, slow):
        with contextlib.suppress(OSError), source, sink:
            while data := source.recv(65536):
                sink.sendall(data)
                if slow:
                    sent.append(len(data))
                    time.sleep(len(data) / bytes_a_second)  # The link's speed, and no wait for anything.

    def accept():
        with contextlib.suppress(OSError):
            while near := server.accept()[0]:
                far = socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", free_port())) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"redis://127.0.0.1:{server.getsockname()[1]}/0"


@pytest.mark.slow
def test_over_a_slow_link_results_are_sent_once_and_other_calls_get_through(own):
    own.worker("-Q", "turns")
    with slow_link(own.redis.port, 5_000_000, sent := []) as url:
        own.worker("-X", "turns", env={"CELERIAC_URL": url})
        large = own.start(batch(*[call("big", size=10_000_000)] * 4), "Done.")
        until(lambda: sum(sent) > 3_000_000)
        assert own.answer(call("write", tag="w")).results == ["w"] and large.status == "running"
        large.result(PATIENCE)
        assert sum(sent) < 42_000_000 and [made.attempt for made in large.calls()] == [1] * 4


def test_large_results_are_read_in_pieces_and_come_out_whole(own):
    own.worker()
    size, fill = 700_000, 'é"\n😀'
    reads = [
        {"offset": 32_765, "limit": 10},
        {"offset": 4 * size - 2},
        {"search": "needle"},
        {"search": fill, "offset": 4 * size - 9},
    ]
    run = own.start(
        call("big", size=size, fill=fill),
        batch(*(call("read_result", ref="big", **r) for r in reads)),
        "Done.",
    )
    middle, end, needle, last_two = own.finish(run).outputs
    whole = fill * size + "NEEDLE"
    assert run.calls()[0].output == whole
    assert (middle["text"], end["text"], end["length"]) == (whole[32_765:32_775], whole[-8:], len(whole))
    assert [[found["offset"] for found in page["matches"]] for page in (needle, last_two)] == [
        [4 * size],
        [4 * size - 8, 4 * size - 4],
    ]


def test_no_step_moves_more_than_a_slice_of_a_large_round_or_tree(own):
    """Counted in the commands of one script call, since time belongs in the benchmark."""
    own.worker("-Q", "turns")
    leaves = own.script(batch(*[call("on_gpu", tag="g")] * 60))
    run = own.start(batch(*[call("helper", prompt=leaves)] * 100, *[call("on_gpu", tag="g")] * 5000))
    until(lambda: sum(child.info().turn for child in run.children()) == 100)
    saved = []
    for action in (
        run.cancel,
        lambda: saved.append(run.export()),
        lambda: own.app.prune(status="cancelled"),
        lambda: own.app.import_run(saved[0]),
    ):
        with own.redis.client.monitor() as monitor:
            action()
            own.redis.client.echo("the end")
            steps = [0]
            while (seen := monitor.next_command())["command"] != "ECHO the end":
                steps += [0] * (seen["client_type"] != "lua")
                steps[-1] += seen["client_type"] == "lua"
        assert max(steps) < 5000
    assert {made.failure for made in run.calls()} == {"cancelled"} and len(run.children()) == 100


def test_siblings_that_wait_for_the_cache_are_woken_and_do_not_poll(own):
    own.worker()
    begun = []
    first = own.script(lambda t: Error(headers={"retry-after": "0.05"}) if not begun else "Helped.")
    run = own.start(batch(*[call("helper", prompt=first)] * 50), "Done.")
    until(lambda: sum(request.prompt == first for request in list(own.claude.requests)) >= 10)

    def sent_once_and_waiting():
        rounds = ("celeriac:{shop}:round:" + own.doc(child).round for child in run.children())
        turns = [json.loads(own.redis.client.hget(key, "body")) for key in rounds]
        return sum(turn.get("why") == "cache" and turn["sends"] == 1 for turn in turns)

    until(lambda: sent_once_and_waiting() >= 45)  # Every ten seconds, another takes the first one's place.
    begun.append(True)
    assert own.finish(run).outputs == ["Helped."] * 50


def test_context_is_stored_once_however_many_sub_agents_share_it(own):
    own.worker()
    before = own.redis.client.info()["used_memory"]
    child = own.script(call("whoami"), "Helped.")
    idle = own.script("Helped.")
    run = own.start(
        batch(call("helper", prompt=child), *[call("helper", prompt=idle)] * 50),
        "Done.",
        context={"doc": "x" * 900_000},
    )
    run.result(PATIENCE)
    [asked] = [made for sub in run.children() for made in sub.calls()]
    assert len(asked.output["data"]["doc"]) == 900_000
    assert own.redis.client.info()["used_memory"] - before < 12_000_000


def test_a_dead_worker_is_rescued_after_redis_clock_has_stepped_back(own):
    def run_ahead(lead):
        own.redis.client.hset(
            "celeriac:{shop}:meta",
            "clock",
            json.dumps({"lead": lead, "seen": int(time.time() * 1000) + 600_000}),
        )

    run_ahead(600_000)  # So all that follows is stamped ten minutes ahead of Redis's own clock,
    doomed = own.worker()
    run = own.start(batch(call("read", tag="r", gate="go"), call("sleep", seconds=1)), "Done.")
    own.noted("start r")
    doomed.kill()
    run_ahead(0)  # as if that had now stepped back.
    own.open("go")
    own.worker()
    assert own.finish(run).outputs == ["r", "The wait is over."]


def test_an_id_that_is_no_calls_changes_nothing(fleet):
    run = fleet.start(call("gated", tag="g"), "Done.")
    at = pending(run)[0].id.partition("-")[0]
    for wrong in (f"{at}-round", f"{at}-body", f"{at}-00", f"{at}-", at):
        with pytest.raises(NotFound):
            run.cancel(wrong)
    run.deny(f"{at}-0")
    assert run.result(PATIENCE) == "Done."


def without_each_field(value):
    for name, inner in (
        value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    ):
        if isinstance(value, dict):
            yield {key: item for key, item in value.items() if key != name}
        for changed in without_each_field(inner) if name not in ("spec", "log", "events") else ():
            yield (
                value | {name: changed}
                if isinstance(value, dict)
                else [*value[:name], changed, *value[name + 1 :]]
            )


def test_an_export_that_is_renamed_or_lacks_any_field_is_refused_or_can_be_removed(own):
    worker = own.worker()
    run = own.start(
        batch(call("keyed", tag="k"), call("sleep", seconds=999), call("gated", tag="g")),
        "Done.",
        id="ticket-7",
    )
    reaches(run, "waiting")
    header, line = run.export().splitlines()
    with pytest.raises(CeleriacError, match="under another id"):
        own.app.import_run(f"{header}\n{line}".replace("ticket-7", "ticket-8"))
    refused = 0
    for damaged in without_each_field(json.loads(line)):
        run.cancel()
        assert own.app.prune(older_than=0) == 1
        try:
            own.app.import_run(
                f"{header}\n{json.dumps(damaged, separators=(',', ':'), ensure_ascii=False)}"
            ).resume()
        except InvalidInput:
            refused += own.app.import_run(f"{header}\n{line}") == run
        run.calls(), run.messages()
    assert refused > 20 and "failed in Redis" not in worker.log
