"""The `celeriac` command."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import urllib.request

import pytest

from celeriac.testing import Error, Reply, batch, call
from support.fleet import PATIENCE, pending, reaches, unique, until
from support.servers import free_port, listening

HOSTILE = "\x1b]0;title\x07\x1b[2J[bold]x"


def test_help_loads_no_heavy_library():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "celeriac", "--help"], capture_output=True, text=True
    )
    assert "doctor" in imports.stdout
    assert not re.search(r"\| +(celery|anthropic|pydantic|redis|rich)$", imports.stderr, re.MULTILINE)


def test_run_prints_only_the_answer_in_a_pipe_and_reads_a_file_or_stdin(fleet, tmp_path):
    prompt = fleet.script(["Looking.", call("echo")], f"Done. {HOSTILE}")
    fleet.scripts[f"{prompt}\n"] = fleet.scripts[prompt]
    (tmp_path / "prompt").write_bytes(f"\ufeff{prompt}\r\n".encode())
    assert fleet.cli("run", "clerk", "-f", tmp_path / "prompt") == "Done. \\x1b]0;title\\x07\\x1b[2J[bold]x\n"
    *events, last = map(json.loads, fleet.cli("run", "clerk", "--json", input=prompt.encode()).splitlines())
    assert (events[0]["type"], last["result"]) == ("status", f"Done. {HOSTILE}")


def test_exit_codes_tell_how_a_run_ended(fleet):
    cancelled = fleet.start(call("gated", tag="g"))
    assert "cancelled" in fleet.cli("cancel", cancelled.id)
    assert "Cancelled" in fleet.cli("watch", cancelled.id, code=4)
    assert "Bad field" in fleet.cli(
        "run", "clerk", fleet.script(Error(400, "invalid_request_error", "Bad field")), code=1
    )
    run_id = unique("budget")
    assert "celeriac resume" in fleet.cli(
        "run", "thrifty", fleet.script(*[call("echo")] * 3, "Done."), "--id", run_id, code=3
    )
    fleet.cli("resume", run_id, "--turns", 9)
    assert fleet.app.run(run_id).result(PATIENCE) == "Done."


def test_mistakes_name_their_remedy(fleet):
    stem = unique("twin")
    for suffix in "ab":
        fleet.start("Done.", id=stem + suffix)
    assert "Give more of the id" in fleet.cli("show", stem, code=1)
    assert "The app has: helper" in fleet.cli("run", "clark", "Hi", code=2)
    assert "-A support.shop:app" in fleet.cli("runs", "-A", "support.shop:ap", code=1)
    assert "not UTF-8" in fleet.cli("run", "clerk", input="Hi".encode("utf-16-le"), code=1)
    (fleet.folder / "broken.py").write_text("import missing_library")
    said = fleet.cli("runs", "-A", "broken:app", code=1)
    assert said.count("File ") == 1 and "missing_library" in said
    assert "with a unit" in fleet.cli("prune", "--older-than", "30", code=1)


def test_a_run_is_steered_and_shown_by_a_shortened_id(fleet):
    calls = batch(
        call("gated", tag=unique()),
        call("refund", amount=999),
        call("fail", message=HOSTILE),
        call("big", size=1, fill=HOSTILE),
    )
    run = fleet.start(calls, "Done.")
    gated, refund = pending(run, 2)
    short = run.id[:8]
    assert re.search(
        rf"{run.id} +waiting\* +clerk",
        until(lambda: run.status == "waiting" and fleet.cli("runs", "--status", "WAITING")),
    )
    assert "refund: needs approval" in fleet.cli("show", short)
    assert f"{refund.id}  refund" in fleet.cli("approve", short, code=1)
    fleet.cli("send", short, "Hurry.")
    fleet.cli("deny", short, refund.id, "--reason", "Too much.")
    fleet.cli("approve", short)
    request = fleet.finish(run)
    assert request.text == "Hurry." and "Too much." in request.outputs[1]
    shown = fleet.cli("show", short) + fleet.cli("show", short, run.calls()[3].id)
    assert (
        "\x1b" not in shown and "\\x1b[2J[bold]xNEEDLE" in shown and "▓ model" in shown and gated.id in shown
    )
    assert json.loads(fleet.cli("show", short, "--json"))["messages"] == run.messages()
    assert fleet.app.run(fleet.cli("fork", short, "--turn", 1).strip()).result(PATIENCE) == "Done."


def test_export_prune_and_import(own):
    own.worker()
    run = own.start("Done.")
    reaches(run, "done")
    exported = own.cli("export", run.id)
    assert own.cli("prune", "--older-than", "0 Days") == "Pruned 1 run.\n"
    assert own.cli("import", input=exported.encode()).strip() == run.id
    assert [listed["id"] for listed in json.loads(own.cli("runs", "--json"))] == [run.id]


class Terminal:
    def __init__(self, fleet, *arguments):
        self.screen, (self.fd, theirs) = "", pty.openpty()
        env = fleet.env | {"CELERIAC_APP": fleet.spec, "TERM": "xterm", "COLUMNS": "120"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "celeriac", *arguments],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=env,
            cwd=fleet.folder,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.SIG_DFL
            ),  # A background job inherits it as ignored.
        )
        fleet.callback(self.process.kill)

    def shows(self, text):
        while text not in self.screen:
            assert select.select([self.fd], [], [], PATIENCE)[0], self.screen
            self.screen += os.read(self.fd, 65536).decode(errors="replace")


def test_a_terminal_streams_text_shows_progress_asks_for_approval_and_explains_ctrl_c(fleet):
    gate, released = unique(), []
    first = Reply(
        ["Streaming words.", batch(call("echo"), call("write", tag=gate, gate=gate))], hold=lambda: released
    )
    prompt = fleet.script(first, call("refund", amount=500), call("sleep", seconds=3600))
    terminal = Terminal(fleet, "run", "clerk", prompt, "--id", gate)
    terminal.shows("Streaming words.")
    released.append(True)
    terminal.shows("1/2")
    fleet.open(gate)
    terminal.shows('refund {"amount": 500}. Approve?')
    os.write(terminal.fd, b"y\n")
    terminal.shows("asleep until")
    terminal.process.send_signal(signal.SIGINT)
    terminal.shows(f"celeriac watch -A support.shop:app {gate}")
    assert terminal.process.wait(PATIENCE) == 130
    assert fleet.app.run(gate).calls()[2].output == "refunded 500"


def test_doctor_finds_each_problem_and_then_none(own):
    lacking = own.worker("-Q", "turns,tools", env={"ANTHROPIC_API_KEY": None})
    own.env["SHOP_VERSION"] = "2"
    said = own.cli("doctor", code=1)
    assert "Queue gpu has no worker" in said and "lacks newer" in said and "Set ANTHROPIC_API_KEY" in said
    lacking.kill()
    own.worker()
    assert "problem" not in own.cli("doctor")
    own.redis.kill()
    assert "Start it" in own.cli("doctor", code=1)


def leftovers(folder):
    """Processes whose working directory is in this folder."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            found += [pid] * os.readlink(f"/proc/{pid}/cwd").startswith(str(folder))
        except OSError:
            continue
    return found


@pytest.fixture
def bare(own):
    """No URL, in an empty folder."""
    del own.env["CELERIAC_URL"]
    own.redis.kill()
    return own


def test_the_demo_sets_both_reminders_with_one_batch_on_two_workers(bare):
    del bare.env["ANTHROPIC_API_KEY"]
    said = bare.cli("demo")
    assert "scripted model" in said
    assert sorted(re.findall(r"ok +(worker-\d)@.* set_reminder", said)) == ["worker-1", "worker-2"]
    assert re.search(r"-01-01T09:00:00  Doctors appointment\n.*-01-01T09:00:00  Taxes due\n$", said)
    assert leftovers(bare.folder) == []
    bare.spec = "celeriac.demo.reminders:app"
    [run] = json.loads(bare.cli("runs", "--json"))
    *_, asked, answered, _ = json.loads(bare.cli("show", run["id"], "--json"))["messages"]
    assert asked["content"][-1]["name"] == "batch_tool" and len(answered["content"]) == 1


def test_with_no_url_run_uses_a_private_redis_that_keeps_its_data(bare):
    assert "CELERIAC_URL" in bare.cli("runs", code=1) and "CELERIAC_URL" in bare.cli("worker", code=1)
    assert bare.cli("run", "clerk", bare.script(call("echo"), "Done."), "--id", "kept") == "Done.\n"
    assert leftovers(bare.folder) == []
    assert (bare.folder / ".celeriac").stat().st_mode & 0o777 == 0o700
    assert bare.cli("watch", "kept") == "Done.\n"


@pytest.mark.slow
def test_ctrl_c_on_a_lone_run_lets_its_call_end_and_watch_takes_the_run_up(bare):
    terminal = Terminal(
        bare,
        "run",
        "clerk",
        bare.script(call("write", tag="w", gate="go"), lambda t: t.outputs[0]),
        "--id",
        "r",
    )
    bare.noted("start w")
    terminal.process.send_signal(signal.SIGINT)
    terminal.shows("Ctrl-C again")
    bare.open("go")
    assert terminal.process.wait(PATIENCE) == 130
    assert bare.cli("watch", "r") == "w\n"


def test_an_attached_app_gets_no_private_redis_unasked(bare):
    bare.env["BROKER"] = "memory://"
    assert "CELERIAC_URL" in bare.cli("run", "-A", "support.theirs:app", "agent", "Hi.", code=1)


@pytest.mark.slow
def test_dev_serves_flower_shares_its_redis_reloads_and_leaves_nothing_even_when_killed(bare):
    def write_app(word):
        (bare.folder / "mine.py").write_text(
            f"from celeriac import Celeriac\napp = Celeriac()\ndef word(): return {word!r}\n"
            "app.agent('a', tools=[word])\n"
        )

    write_app("old")
    bare.spec, port = "mine:app", free_port()
    prompt = bare.script(call("word"), lambda t: t.results[0])
    dev = bare.spawn("celeriac", "dev", "-A", "mine:app", "--port", port)
    dev.wait_for(lambda: listening(port) and "[queues]" in dev.log, "Flower and a worker")
    assert bare.cli("run", "a", prompt) == "old\n"
    assert prompt in urllib.request.urlopen(f"http://127.0.0.1:{port}/runs").read().decode()
    write_app("newer")
    dev.wait_for(lambda: "Warm shutdown" in dev.log and dev.log.count("[queues]") == 2, "the reload")
    assert bare.cli("run", "a", prompt) == "newer\n"
    dev.popen.kill()
    dev.popen.wait()
    until(lambda: leftovers(bare.folder) == [])
