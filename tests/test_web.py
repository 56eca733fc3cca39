"""The Runs tab tells the truth and can be read, in the real Flower and a real Chromium."""

import json
import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from celeriac.testing import Error, Reply, batch, call
from support.fleet import PATIENCE, POOLS, Fleet, pending, reaches, unique, until
from support.servers import listening
from support.web import LOGIN, flower, get

pytestmark = pytest.mark.slow
HOSTILE = '"><img src=x onerror="document.title=1"><script>document.title=1</script>'
PHONE = {"width": 390, "height": 800}
CITED = {
    "type": "web_search_result_location",
    "url": "https://a.test/",
    "title": "A page",
    "cited_text": "So it is.",
}
ANSWER = [
    {"type": "thinking", "thinking": "Weighing it up."},
    "## Findings\n\n| Order | Days |\n|---|--:|\n| 7 | 3 |\n\n[bad](javascript:alert(1)) "
    "![far](https://a.test/x.png) ",
    {"type": "text", "text": "**It is late.**", "citations": [CITED]},
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("web")) as fleet:
        fleet.site = flower(fleet)
        fleet.worker("-X", "gpu")
        yield fleet


def test_watch_a_live_run_send_it_a_message_and_follow_its_tasks(fleet, visit):
    fleet.answer(call("echo"))
    released = []
    run = fleet.start(
        Reply(["Words *as* they stream.", call("fail")], hold=lambda: released), "Done.", lambda t: t.text
    )
    page = visit(fleet.site)
    page.get_by_role("link", name="Runs").click()
    page.get_by_role("link", name=run.id).click()
    expect(page.locator("#streaming")).to_have_text("Words as they stream.")
    released.append(True)
    expect(page.locator("summary", has_text="fail(")).to_contain_text("KeyError: 'boom'")
    page.locator("summary", has_text="fail(").click()
    expect(page.locator("#status")).to_have_text("done")
    page.get_by_label("Message").fill("a & b")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".said.markdown").last).to_have_text("a & b")
    expect(page.get_by_text("raise KeyError(message)")).to_be_visible()
    page.get_by_role("link", name="Flower task").click()
    expect(page.get_by_text("FAILURE").first).to_be_visible()
    page.get_by_role("link", name="Its run").click()
    page.get_by_role("link", name="Its tasks").click()
    expect(page.get_by_text("Showing 1 to 4 of 4 tasks")).to_be_visible()


def test_hostile_text_stays_text(fleet, visit):
    calls = [
        call("echo", value=HOSTILE),
        call("fail", message=HOSTILE),
        call(HOSTILE),
        call("gated", tag=HOSTILE),
    ]
    fleet.scripts[HOSTILE] = [[HOSTILE, batch(*calls)]]
    run = fleet.shop.clerk.start(HOSTILE, id=f"a/b?{HOSTILE}")
    reaches(run, "waiting")
    page = visit(f"{fleet.site}/runs?agent=clerk")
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


@pytest.mark.parametrize("pool", ["ours", "prefork"])
def test_the_tasks_tab_has_one_row_a_call_and_shows_as_done_only_what_is(own, pool):
    site = flower(own, "--basic-auth=ann:pw")
    worker = own.worker(*POOLS[pool])
    until(lambda: worker.name in get(f"{site}/api/workers?status=1", LOGIN)[1])

    def rows():
        tasks = json.loads(get(f"{site}/api/tasks", LOGIN)[1]).values()
        return sorted((task["name"] + task["args"], task["state"]) for task in tasks if task["name"])

    refunds = [call("refund", amount=amount) for amount in (1, 200, 300, 400)]
    run = own.start(batch(*refunds, call("sleep", seconds=0)), Error(400, "invalid_request_error", "No."))
    approved, denied, last = pending(run, 3)
    run.approve(approved.id)
    run.deny(denied.id)
    states = zip((1, 200, 300, 400), ("SUCCESS", "SUCCESS", "REVOKED", "RETRY"), strict=True)
    expected = [(f"refund(amount={amount})", state) for amount, state in states]
    until(lambda: rows() == [("clerk.turn()", "SUCCESS"), *expected, ("sleep(seconds=0)", "SUCCESS")])
    run.deny(last.id)
    until(lambda: rows()[:2] == [("clerk.turn()", "FAILURE"), ("clerk.turn()", "SUCCESS")])


def test_the_timeline_has_a_red_bar_for_each_failure_and_the_models_bars_hold_only_its_time(fleet, visit):
    run = fleet.start(batch(*(call("fail" if n % 37 == 0 else "echo") for n in range(400))), "Done.")
    run.result(PATIENCE)
    page = visit(f"{fleet.site}/run/{run.id}")
    assert page.locator(".timeline rect.failed").count() == 11
    titles = page.locator(".timeline g:has(rect.model) title").all_text_contents()
    assert len(titles) == 2 and all(title.startswith("Claude: ") for title in titles)


def test_a_long_run_is_paged_both_ways_and_says_what_it_shows(fleet, visit):
    run = fleet.start(lambda t: batch(*[call("echo", value=t.turn)] * 4) if t.turn < 49 else "Done.")
    run.result(PATIENCE)
    page = visit(f"{fleet.site}/run/{run.id}")
    expect(page.locator(".timeline h2")).to_contain_text("of turns 31 to 50 only, of 50")
    expect(page.locator("#live")).to_contain_text(
        re.compile(rf"{run.prompt}.*Started .* UTC.*ended", re.DOTALL)
    )
    for link, turns in [("Earlier", "11 to 30"), ("First", "1 to 20"), ("Later", "21 to 40")]:
        page.get_by_role("link", name=link).first.click()
        expect(page.locator("#conversation .paging").first).to_contain_text(turns)
    page.locator(".call summary").first.click()
    expect(page.locator(".call[open] pre").last).to_have_text("20")


def test_filters_combine_and_page_and_say_when_nothing_matches(fleet):
    stem = unique("order-")
    runs = [fleet.start(call("webhook") if n < 3 else "Done.", id=f"{stem}{n}") for n in range(110)]
    until(lambda: all(run.status in ("done", "waiting") for run in runs))
    for query, said in {
        "offset=100": "101 to 110 of 110",
        "status=done": "1 to 50 of 107",
        "person=1": "1 to 3 of 3",
        "agent=reader": "Nothing matches",
    }.items():
        assert said in get(f"{fleet.site}/runs?id={stem}&{query}")[1]
    for run in runs[:3]:
        run.cancel()


def test_the_overview_counts_the_last_day_and_the_totals_keep_older_hours(own, visit):
    own.worker()
    own.answer(call("refuse"))
    [key] = own.redis.client.keys("*:hour:*")[:1]
    own.redis.client.hincrby(key, "hour", -24)
    own.answer(batch(call("fail"), call("write", tag="w", seconds=0.3), call("echo")))
    reaches(own.start(Error(400, "invalid_request_error", "No.")), "failed")
    pending(own.start(call("webhook")))
    page = visit(f"{(site := flower(own))}/runs")
    said = (
        r"person\s*1 run.*\$0\.0.*3 runs and 1 failed.*Slowest tools\s*write.*failing tools\s*fail 1 of 1\s*$"
    )
    expect(page.locator("#overview")).to_contain_text(re.compile(said, re.DOTALL))
    assert 'outcome="error",tool="refuse"} 1.0' in get(f"{site}/metrics")[1]


def rich_run(fleet):
    made = [call("odd", name=name) for name in ("wide_png", "pdf", "files")]
    helper = call("helper", prompt=fleet.script(call("refund", amount=700), "Helped."))
    waits = [call("refund", amount=500), call("webhook"), call("sleep", seconds=999), helper]
    run = fleet.start(
        [*ANSWER, batch(*made, call("big", size=3_000_000), call("fail"))], batch(*waits), "Done."
    )
    pending(run, 3)
    return run


def test_answers_pictures_pdfs_thinking_citations_and_large_results_are_shown(fleet, visit):
    run = rich_run(fleet)
    page = visit(f"{fleet.site}/run/{run.id}")
    answer = page.locator(".said.markdown")
    expect(answer.locator("h2, td, strong")).to_have_text(["Findings", "7", "3", "It is late."])
    assert answer.locator("img, a[href^=javascript]").count() == 0
    expect(page.locator(".citations")).to_have_text("A page: So it is.")
    for summary in page.locator("#turn-1 summary").all():
        summary.click()
    expect(page.get_by_text("Weighing it up.")).to_be_visible()
    expect(page.locator(".call img")).to_have_js_property("naturalWidth", 2000)
    assert (
        page.request.get(fleet.site + page.locator("iframe").get_attribute("src")).body().startswith(b"%PDF")
    )
    assert '"files": [\n    "a.py",' in page.locator(".call").nth(2).inner_text()
    assert re.search(r"3\.0 MB.*xxxx", page.locator(".call").nth(3).inner_text(), re.DOTALL)
    run.cancel()


def test_a_refresh_keeps_focus_text_and_scroll_and_follows_a_stream_unless_the_reader_has_left_it(
    fleet, visit
):
    run = fleet.start(Reply("A line.\n\n" * 2000, seconds=60))
    page = visit(f"{fleet.site}/run/{run.id}")

    def grows():
        lines = page.locator("#streaming p").count()
        page.wait_for_function(f"() => document.querySelectorAll('#streaming p').length > {lines + 40}")
        return page.evaluate("[scrollY, document.documentElement.scrollHeight - innerHeight - scrollY]")

    grows()
    page.get_by_label("Message").fill("Half a thou")
    page.evaluate("scrollTo({top: 1e6, behavior: 'instant'})")
    assert grows()[1] < 5
    page.evaluate("scrollTo({top: 100, behavior: 'instant'})")
    assert grows()[0] == 100
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("Half a thou")
    run.cancel()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_nothing_serious_and_a_phone_needs_no_sideways_scrolling(fleet, visit, scheme):
    run, paused = rich_run(fleet), fleet.start(lambda t: call("echo"), agent="thrifty")
    run.deny(run.pending()[1].id)
    reaches(paused, "paused")
    for path in ("runs", f"run/{run.id}", f"run/{paused.id}"):
        page = visit(f"{fleet.site}/{path}", color_scheme=scheme, bypass_csp=True)
        page.evaluate(
            "document.querySelectorAll('details:not(:has(iframe))').forEach((one) => (one.open = true))"
        )
        for size in (page.viewport_size, PHONE):
            page.set_viewport_size(size)
            found = Axe().run(page).response["violations"]
            serious = [
                (v["id"], n["html"])
                for v in found
                if v["impact"] in ("serious", "critical")
                for n in v["nodes"]
            ]
            assert serious == [] and page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    run.cancel()
    paused.cancel()


def test_a_round_of_ten_thousand_says_why_it_waits_on_a_small_page(fleet):
    run = fleet.start(batch(*[call("on_gpu", tag="g")] * 9999, call("fail")))
    until(lambda: "1 error" in get(f"{fleet.site}/run/{run.id}")[1])
    _, html = get(f"{fleet.site}/run/{run.id}")
    assert "no worker on queue gpu" in html and "KeyError" in html and len(html) < 100_000
    assert re.search(r"shop.gpu</td>\s*<td[^>]*>9999<", get(f"{fleet.site}/broker")[1])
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


def test_the_list_filters_by_tenant_and_label_and_the_metrics_name_no_tenant(fleet, visit):
    tenant = unique("<b>tenant")
    runs = [fleet.start("Done.", tenant=tenant, labels={"user": user}) for user in ("u1", "u2")]
    assert [run.result(PATIENCE) for run in runs] == ["Done."] * 2
    page = visit(f"{fleet.site}/runs")
    page.get_by_label("Tenant").fill(tenant)
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#list td.id")).to_have_text([run.id for run in reversed(runs)])
    page.get_by_label("label=value").fill("user = u1")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#list td.id")).to_have_text([runs[0].id])
    metrics = page.request.get(f"{fleet.site}/metrics").text()
    assert "celeriac_" in metrics and "tenant" not in metrics
