"""The Runs tab, in the real Flower and a real Chromium."""

import base64
import json
import shutil
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, Fleet, pending, reaches, unique, until
from support.servers import free_port, listening

HOSTILE = '"><img src=x onerror="document.title=1"><script>document.title=1</script>'
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
LOGIN = {"Authorization": "Basic " + base64.b64encode(b"ann:pw").decode()}


def flower(fleet, *flags, command=("celeriac", "flower", "-A", "support.shop:app")):
    port = free_port()
    fleet.spawn(*command, f"--port={port}", *flags).wait_for(lambda: listening(port), "Flower")
    return f"http://127.0.0.1:{port}"


def get(url, headers=None, data=None):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers or {})) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("web")) as fleet:
        fleet.site = flower(fleet)
        fleet.worker("-X", "gpu")
        yield fleet


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET.split())


@pytest.fixture
def page(browser):
    with browser.new_context(http_credentials={"username": "ann", "password": "pw"}) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request",
            lambda request: request.url.startswith(("http://127.0.0.1", "data:")) or problems.append(request),
        )
        yield page
        assert problems == []


def test_watch_a_live_run_decide_its_calls_and_send_it_a_message(fleet, page):
    fleet.answer(call("echo"))
    released = []
    calls = batch(call("refund", amount=500), call("gated", tag="g"), call("fail"))
    run = fleet.start(
        Reply(["Words as they stream.", calls], hold=lambda: released),
        "All settled.",
        lambda t: f"Heard {t.text}",
    )
    page.goto(fleet.site)
    page.get_by_role("link", name="Runs").click()
    page.get_by_role("link", name=run.id).click()
    expect(page.locator("#streaming")).to_have_text("Words as they stream.")
    released.append(True)
    page.locator(".pending", has_text="refund").get_by_role("button", name="Approve").click()
    expect(page.locator(".pending")).to_have_count(1)
    page.get_by_label("Reason or outcome").fill("Not today.")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Deny").click()
    expect(page.locator("#status")).to_have_text("done")
    refunded, denied, _ = fleet.finish(run).outputs
    assert refunded == "refunded 500" and "Not today." in denied
    page.locator("summary", has_text="fail(").click()
    page.get_by_label("Message").fill("a & b")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".said").last).to_have_text("Heard a & b")
    expect(page.get_by_text("raise KeyError(message)")).to_be_visible()
    expect(page.locator(".timeline svg rect.model")).to_have_count(3)
    page.locator("details[open]").get_by_role("link", name="Flower task").click()
    expect(page.get_by_text("FAILURE").first).to_be_visible()
    page.get_by_role("link", name="Tasks").first.click()
    page.get_by_role("searchbox").press_sequentially(f"kwargs:run={run.id}")
    expect(
        page.get_by_text("Showing 1 to 7 of 7 tasks")
    ).to_be_visible()  # Three turns, two checks and two calls.


def test_hostile_text_stays_text(fleet, page):
    fleet.scripts[HOSTILE] = [
        [
            HOSTILE,
            batch(
                call("echo", value=HOSTILE),
                call("fail", message=HOSTILE),
                call(HOSTILE),
                call("gated", tag=HOSTILE),
            ),
        ]
    ]
    run = fleet.shop.clerk.start(HOSTILE, id=f"a/b?{HOSTILE}")
    reaches(run, "waiting")
    page.goto(f"{fleet.site}/runs?agent=clerk")
    assert page.locator("main img, main script").count() == 0
    page.get_by_role("link", name=run.id).click()
    expect(page.locator(".said").last).to_have_text(HOSTILE)
    page.get_by_role("button", name="Cancel run").click()
    expect(page.locator("#status")).to_have_text("cancelled")
    assert page.locator("main img, main script").count() == 0 and page.title() != "1"
    assert (
        page.goto(f"{fleet.site}/call/{run.calls()[0].id}/out")
        .headers["content-type"]
        .startswith("text/plain")
    )


def test_behind_a_login_and_a_prefix_a_paused_run_resumes_and_decisions_bear_the_users_name(fleet, page):
    site = flower(fleet, "--basic-auth=ann:pw", "--url-prefix=ops") + "/ops"
    child = fleet.script(call("echo"), call("echo"), call("gated", tag=unique()), "Child done.")
    run = fleet.start(call("helper", prompt=child), "Done.", agent="thrifty")
    assert [get(f"{site}{path}")[0] for path in ("/runs", f"/run/{run.id}", "/call/ab-0/out")] == [401] * 3
    page.goto(f"{site}/run/{run.id}")
    page.get_by_label("Budget in turns").fill("many")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#problem")).to_contain_text("must be a number")
    page.get_by_label("Budget in turns").fill("10")
    page.get_by_role("button", name="Resume").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#status")).to_have_text("done")
    page.locator("#family").get_by_role("link", name="helper").click()
    expect(page.locator("details").last).to_contain_text("approved by ann")


def test_a_round_of_ten_thousand_says_why_it_waits_on_a_small_page(fleet):
    run = fleet.start(batch(*[call("on_gpu", tag="g")] * 9999, call("fail")))
    until(lambda: "1 error" in get(f"{fleet.site}/run/{run.id}")[1])
    _, html = get(f"{fleet.site}/run/{run.id}")
    assert "no worker on queue gpu" in html and "KeyError" in html and len(html) < 100_000
    assert 'celeriac_queue_depth{queue="gpu"} 9999.0' in get(f"{fleet.site}/metrics")[1]
    run.cancel()
    assert 'celeriac_queue_depth{queue="gpu"} 0.0' in get(f"{fleet.site}/metrics")[1]


def test_the_list_pages_and_filters_with_runs_that_need_a_person_first(fleet):
    asking = fleet.start(call("gated", tag="g"), agent="noisy")
    pending(asking)
    others = [fleet.start("Done.", agent="noisy") for _ in range(50)]
    first, second = (get(f"{fleet.site}/runs?agent=noisy&offset={offset}")[1] for offset in (0, 50))
    assert (
        first.index(asking.id) < first.index(others[-1].id)
        and others[0].id in second
        and others[0].id not in first
    )
    assert others[-1].id not in get(f"{fleet.site}/runs?status=waiting")[1]
    asking.cancel()


def test_metrics_count_runs_calls_tokens_and_cost(fleet):
    run = fleet.start(call("echo"), "Done.", agent="coder")
    fleet.answer(call("refuse"))
    run.result(PATIENCE)
    samples = [
        s
        for family in text_string_to_metric_families(get(f"{fleet.site}/metrics")[1])
        for s in family.samples
    ]
    found = {(s.name, *sorted(s.labels.values())): s.value for s in samples}
    assert found["celeriac_runs", "done"] >= 2 and found["celeriac_queue_wait_seconds_count", "turns"] >= 4
    assert (
        found["celeriac_calls_total", "error", "refuse"]
        == found["celeriac_tool_seconds_count", "refuse"]
        == 1
    )
    assert found["celeriac_tokens_total", "coder", "output"] == run.usage.output_tokens
    assert found["celeriac_cost_usd_total", "coder"] == pytest.approx(run.usage.usd)


def test_it_is_safe_by_default(fleet):
    run = fleet.start(call("gated", tag="g"))
    reaches(run, "waiting")
    token = {"Cookie": "_xsrf=abcd", "X-XSRFToken": "abcd"}
    for headers in ({}, token | {"Sec-Fetch-Site": "cross-site"}, token | {"Host": "rebound.example"}):
        assert get(f"{fleet.site}/run/{run.id}", headers, b"action=cancel")[0] == 403
    assert get(f"{fleet.site}/runs", {"Host": "rebound.example"})[0] == 403
    assert not listening(int(fleet.site.rpartition(":")[2]), "127.0.0.2")
    assert "--basic-auth" in fleet.cli("flower", "--address=0.0.0.0", code=1)
    read_only = flower(fleet, "--read-only")
    assert get(f"{read_only}/run/{run.id}", token, b"action=cancel")[0] == 403
    assert 'method="post"' not in get(f"{read_only}/run/{run.id}")[1] and run.status == "waiting"
    assert get(f"{fleet.site}/run/{run.id}", token, b"action=cancel")[0] == 204


def test_stock_flower_sees_our_workers_and_revokes_a_call(fleet):
    site = flower(
        fleet, "--address=127.0.0.1", "--basic-auth=ann:pw", command=("celery", "-b", fleet.url, "flower")
    )
    until(lambda: fleet.workers[0].name in get(f"{site}/api/workers?status=1", LOGIN)[1])
    run = fleet.start(call("nap", seconds=999), "Done.")
    [task] = until(lambda: json.loads(get(f"{site}/api/tasks?taskname=nap&state=STARTED", LOGIN)[1]).values())
    assert (task["args"], task["kwargs"]) == ("(seconds=999)", repr({"run": run.id}))
    assert get(f"{site}/api/task/revoke/{task['uuid']}?terminate=true", LOGIN, b"")[0] == 200
    assert "revoked" in fleet.finish(run).results[0]
    assert get(f"{fleet.site}/worker/{fleet.workers[0].name}")[0] == get(f"{fleet.site}/broker")[0] == 200
