"""The examples, run as their README says, with the scripted model."""

import itertools
import json
import re
import sqlite3
import subprocess
import sys
import urllib.request

import pytest

from celeriac import Celeriac, NotFound
from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, pending, reaches, until
from support.servers import ROOT, free_port, listening

EXAMPLES = ROOT / "examples"


def serve(fleet, name, spec, path=EXAMPLES, **env):
    fleet.app, fleet.spec = Celeriac(name, fleet.url), spec
    fleet.callback(fleet.app.binding.disconnect)
    fleet.env |= {"PYTHONPATH": str(path), **env}


def start(fleet, agent, *replies):
    run = fleet.app.run(fleet.cli("run", agent, prompt := fleet.script(*replies), "--detach").strip())
    run.prompt = prompt
    return run


def test_the_support_desk_refunds_once_through_a_worker_kill(own):
    database = own.folder / "desk.sqlite3"
    serve(own, "desk", "desk.celery", EXAMPLES / "support_desk", DESK_DB=str(database), DESK_BROKER=own.url)
    del own.env["CELERIAC_URL"]

    def manage(*arguments):
        process = own.spawn(sys.executable, EXAMPLES / "support_desk" / "manage.py", *arguments)
        assert process.popen.wait(PATIENCE) == 0, process.log

    def refunds():
        with sqlite3.connect(database) as db:
            return db.execute("select order_id from desk_refund").fetchall()

    manage("migrate", "--run-syncdb")
    lookups = batch(*(call("look_up", order_id=n) for n in (1, 2, 3)))
    prompt = own.script(
        lookups, call("refund", order_id=2), call("look_up", order_id=2), lambda t: str(t.results)
    )
    program = f"""
from django.db import transaction
from desk.agents import open_ticket
for customer, item in [("ann", "kettle"), ("ann", "lamp"), ("bob", "desk")]:
    Order.objects.create(customer=customer, item=item, price="19.90")
open_ticket("ann", {prompt!r})
with transaction.atomic():
    open_ticket("ann", "Never mind.")
    transaction.set_rollback(True)
"""
    manage("shell", "-c", program)
    doomed = own.worker("-c", "2", stock=True, env={"DESK_BANK_SECONDS": "600"})
    run = own.app.run("ticket-1")
    run.prompt = prompt
    with pytest.raises(NotFound):
        own.app.run("ticket-2")
    assert [made.name for made in pending(run)] == ["refund"] and refunds() == []
    own.spec = "desk.agents:app"
    own.cli("approve", "ticket-1")
    until(refunds)
    doomed.kill()
    own.worker("-c", "2")
    assert "'refunds': 1" in run.result(PATIENCE) and refunds() == [(2,)]
    _, looked, refunded, _ = own.requests(run)
    assert (
        looked.outputs[1] == {"item": "lamp", "price": "19.90", "refunds": 0}
        and "DoesNotExist" in looked.outputs[2]
    )
    assert "outcome is unknown" in refunded.results[0]


@pytest.mark.slow
def test_the_audit_sweeps_the_standard_library_on_a_beat_schedule(own):
    sweep = """
import asyncio
files = (await list_files())["files"]
async def check(path):
    try:
        return path, await check_file(path=path)
    except RuntimeError as error:
        return path, [str(error)]
worst = sorted(await asyncio.gather(*map(check, files)), key=lambda found: -len(found[1]))[:5]
{"files_checked": len(files), "worst": [{"path": path, "problem": found[0]} for path, found in worst]}
"""
    own.scripts["Audit the tree."] = [call("run_code", code=sweep), lambda t: json.dumps(t.results[0])]
    serve(own, "audit", "audit:app")
    own.worker("-X", "cpu")
    cpu = own.worker("-Q", "cpu", "-P", "prefork", "-c", "2")
    # Beat as the README starts it, except that the last run was two days ago.
    overdue = "app.celery.conf.beat_schedule['nightly']['last_run_at'] = app.celery.now() - timedelta(2)"
    own.spawn(
        sys.executable,
        "-c",
        f"from datetime import timedelta; from audit import app; {overdue}; app.celery.start(['beat'])",
    )
    run = until(own.app.runs)[-1]
    answer = run.result(170)
    calls = run.children()[0].calls()
    assert answer["files_checked"] == len(calls[0].output["files"]) > 500 and len(answer["worst"]) == 5
    assert {made.worker for made in calls[1:]} == {cpu.name} and run.info().budget["usd"] == 5


def test_the_classifier_labels_a_csv_with_no_redis_of_its_own(own):
    own.claude.script = lambda t: json.dumps(
        {"mood": "happy" if "lovely" in t.prompt else "mixed", "topic": "product"}
    )
    arguments = [
        "-A",
        "classify:app",
        "classifier",
        EXAMPLES / "reviews.csv",
        "-p",
        "{review}",
        "-o",
        "out.csv",
    ]
    process = own.spawn(
        sys.executable,
        "-m",
        "celeriac",
        "map",
        *arguments,
        env={"CELERIAC_URL": None, "PYTHONPATH": str(EXAMPLES)},
    )
    assert process.popen.wait(PATIENCE) == 0, process.log
    assert (own.folder / "out.csv").read_text("utf-8-sig").splitlines()[:2] == [
        '"order","review","mood","topic","error"',
        '"1001","The lamp is lovely and came a day early.","happy","product",""',
    ]


def git_version():
    return tuple(map(int, subprocess.check_output(["git", "--version"]).split()[2].split(b".")[:2]))


@pytest.mark.skipif(git_version() < (2, 52), reason="mcp-server-git needs git 2.52")
@pytest.mark.slow
def test_triage_reviews_commits_sleeps_and_is_steered(own):
    def commit(check, message):
        (repo / "Makefile").write_text(f"check:\n\t{check}\n")
        for command in (
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", message],
        ):
            subprocess.run(["git", *command], cwd=repo, check=True, capture_output=True)

    def delegate(transcript):
        prompts = []
        for sha in re.findall(r"[0-9a-f]{40}", transcript.outputs[0]):
            show = call("git_show", repo_path=str(repo), revision=sha)
            prompts.append(
                own.script(show, lambda t: "Guilty." if "+\tfalse" in t.results[0] else "Harmless.")
            )
        return batch(*(call("reviewer", prompt=prompt) for prompt in prompts))

    subprocess.run(["git", "init", "-q", repo := own.folder / "repo"], check=True)
    commit("true", "Add the check")
    commit("false", "Tidy up")
    serve(own, "triage", "triage:app", TRIAGE_REPO=str(repo))
    own.worker()
    look = batch(call("git_log", repo_path=str(repo)), call("health_check"))
    run = start(
        own,
        "lead",
        look,
        delegate,
        call("sleep", seconds=3600),
        call("health_check"),
        lambda t: str(t.results[0]["healthy"]),
    )
    until(lambda: any("asleep until" in reason for reason in own.why(run)))
    commit("true", "Revert")
    own.cli("send", run.id, "I have reverted it.")
    own.cli("complete", run.id, run.calls()[-1].id, "Woken early.")
    assert run.result(PATIENCE) == "True"
    _, first, reviews, woken, _ = own.requests(run)
    assert (first.outputs[1]["healthy"], reviews.outputs, woken.text) == (
        False,
        ["Guilty.", "Harmless."],
        "I have reverted it.",
    )


@pytest.fixture
def chat(own):
    serve(own, "chat", "sse:app")
    own.worker()
    port = free_port()
    server = own.spawn(sys.executable, "-m", "uvicorn", "sse:api", "--port", port)
    server.wait_for(lambda: listening(port), "uvicorn")
    return f"http://127.0.0.1:{port}"


def test_the_chats_stream_resumes_from_last_event_id_and_follows_later_replies(own, chat):
    def ask(path, body=None, **headers):
        headers |= {"content-type": "application/json", "cookie": "login=ann.acme"}
        return urllib.request.urlopen(
            urllib.request.Request(chat + path, body and json.dumps(body).encode(), headers)
        )

    def stream(count, **headers):
        with ask(f"/runs/{run_id}/events", **headers) as lines:
            return list(itertools.islice((json.loads(x[5:]) for x in lines if x.startswith(b"data:")), count))

    run_id = json.load(ask("/runs", {"prompt": own.script("Hello there.", "Again.")}))["id"]
    before = stream(2)
    reaches(own.app.run(run_id), "done")
    for _ in range(2):
        ask(f"/runs/{run_id}/messages/m1", {"prompt": "More."})
    after = stream(7, **{"Last-Event-ID": str(before[-1]["id"])})
    assert [(event["id"], event["type"]) for event in before + after] == list(
        enumerate("status text reply status message status text reply status".split(), 1)
    )


def test_the_chats_page_streams_stops_and_approves_an_edit_and_keeps_users_apart(own, chat, visit):
    from playwright.sync_api import expect

    def log_in(user, tenant):
        page = visit(chat)
        page.get_by_label("User").fill(user)
        page.get_by_label("Company").fill(tenant)
        page.get_by_role("button", name="Log in").click()
        return page

    def say(text):
        ann.get_by_label("Message").fill(text)
        ann.get_by_role("button", name="Send").click()

    endless = Reply("A <b>long</b> story", hold=lambda: False)
    prompt = own.script(endless, "Stopped.", call("refund", order=7, amount=100), lambda t: t.results[0])
    ann = log_in("ann", "acme")
    say(prompt)
    expect(ann.locator("#said .claude")).to_have_text("A <b>long</b> story")
    ann.get_by_role("button", name="Stop").click()
    expect(ann.locator("#said .claude")).to_have_text(["A <b>long</b> story", "Stopped."])
    say("Refund me.")
    expect(ann.get_by_label("amount")).to_have_value("100")

    [run] = own.app.runs(tenant="acme", labels={"user": "ann"})
    asked = run.pending()[0].id
    for other in (log_in("bob", "acme"), log_in("ann", "globex")):
        assert other.request.get(f"{chat}/runs").json() == []
        for path in ("events", "opening"):
            assert other.request.get(f"{chat}/runs/{run.id}/{path}").status == 404
        for path in ("stop", "messages/m", f"calls/{asked}/approve", f"calls/{asked}/deny"):
            assert other.request.post(f"{chat}/runs/{run.id}/{path}", data={"prompt": "Hi."}).status == 404
        theirs = other.request.post(f"{chat}/runs", data={"prompt": own.script("Hello.")}).json()["id"]
        assert (
            other.request.post(
                f"{chat}/runs/{theirs}/calls/{asked}/approve",
                data="{}",
                headers={"content-type": "application/json"},
            ).status
            == 409
        )

    ann.reload()
    ann.get_by_role("button", name=prompt).click()
    ann.get_by_label("amount").fill("half")
    ann.get_by_role("button", name="Approve").click()
    expect(ann.get_by_role("alert")).to_contain_text("do not fit refund")
    ann.get_by_label("amount").fill("50")
    ann.get_by_role("button", name="Approve").click()
    expect(ann.locator("#said .claude").last).to_contain_text("Refunded 50 on order 7 of acme.")
    expect(ann.get_by_role("button", name="Approve")).to_be_disabled()
