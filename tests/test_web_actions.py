"""Deciding in the Runs tab: behind a login and a prefix, by two people at once, and through restarts."""

import re

import pytest
from playwright.sync_api import expect

from celeriac import InvalidInput
from celeriac.testing import batch, call
from celeriac.views.typed import figure
from support.fleet import PATIENCE, Fleet, pending, reaches, unique
from support.servers import free_port
from support.web import flower, get

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("web")) as fleet:
        fleet.site = flower(fleet, "--basic-auth=ann:pw,bob:pw", "--url-prefix=ops") + "/ops"
        fleet.worker()
        yield fleet


@pytest.fixture
def refunds(fleet, visit):
    def refunds(count=3, **options):
        run = fleet.start(batch(*(call("refund", amount=200 + n) for n in range(count))), "Done.", "Again.")
        pending(run, count)
        return run, visit(f"{fleet.site}/run/{run.id}", **options)

    return refunds


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def decisions(run):
    return [[(made.decision, made.by) for made in one.decisions] for one in run.calls()]


def test_pages_need_the_login(fleet):
    paths = ("/runs", "/run/x", "/call/ab-0/out", "/call/ab-0/attachment/1", "/api/tasks", "/broker")
    assert [get(fleet.site + path)[0] for path in paths] == [401] * len(paths)


@pytest.mark.parametrize(("name", "decision"), [("Approve", "approved"), ("Deny", "denied")])
@pytest.mark.parametrize("width", [1280, 390])
def test_a_second_click_finds_the_decided_card_where_it_was(refunds, name, decision, width):
    run, page = refunds(viewport={"width": width, "height": 800})
    places = [card.bounding_box()["y"] for card in page.locator("[data-card]").all()]
    box = button(page, name).bounding_box()
    page.mouse.dblclick(box["x"] + 9, box["y"] + 9)
    expect(page.locator(".verdict")).to_contain_text(f"{decision.capitalize()} by ann")
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    assert [card.bounding_box()["y"] for card in page.locator("[data-card]").all()] == pytest.approx(
        places, abs=1
    )
    assert decisions(run) == [[(decision, "ann")], [], []]


@pytest.mark.parametrize("seen", [True, False])
def test_one_who_points_at_approve_while_a_colleague_denies_is_told(fleet, visit, refunds, seen):
    run, page = refunds()
    button(page, "Approve").hover()
    if not seen:
        page.route(
            "**/run/*", lambda route: route.continue_() if route.request.method == "POST" else route.abort()
        )
    colleague = visit(page.url, "bob")
    colleague.get_by_label("Reason or outcome").first.fill("Not today.")
    colleague.keyboard.press("Enter")
    button(colleague, "Deny").click()
    expect((page if seen else colleague).locator(".verdict")).to_contain_text(
        re.compile("Denied by bob.*Not today.")
    )
    page.mouse.down()
    page.mouse.up()
    expect(page.locator(".verdict" if seen else "#problem")).to_contain_text(
        re.compile("denied by bob", re.I)
    )
    assert decisions(run) == [[("denied", "bob")], [], []]


def test_a_click_on_a_button_that_has_just_come_under_the_pointer_does_nothing(fleet, visit, refunds):
    run, page = refunds()
    button(page, "Approve").hover()
    # As if a change above had moved the cards up by one, with the next refresh.
    page.evaluate("""() => {
        const morph = Idiomorph.morph, [first, second] = document.querySelectorAll("[data-card]");
        Idiomorph.morph = (...given) => {
            morph(...given);
            document.body.style.marginTop = `${first.offsetTop - second.offsetTop}px`;
            setTimeout(() => second.querySelector("[value=approved]").dispatchEvent(
                new MouseEvent("click", {detail: 1, bubbles: true, cancelable: true})));
            Idiomorph.morph = morph;
        };
    }""")
    expect(page.locator("#problem")).to_contain_text("nothing was done")
    assert decisions(run) == [[], [], []]


def test_the_page_follows_while_text_is_selected_and_a_box_has_the_cursor(refunds):
    run, page = refunds(2)
    page.get_by_label("Reason or outcome").last.fill("Half a rea")
    page.locator(".pending pre").first.select_text()
    run.approve(run.pending()[0].id, by="ops")
    expect(page.locator(".verdict")).to_contain_text("Approved by ops")
    expect(page.get_by_label("Reason or outcome")).to_have_value("Half a rea")
    assert "200" in page.evaluate("getSelection().toString()")
    page.get_by_label("Reason or outcome").focus()
    run.cancel()
    expect(page.locator("#status")).to_have_text("cancelled")
    expect(page.locator("#cards button")).to_have_count(0)


def test_a_message_whose_answer_is_lost_is_sent_once_and_no_form_waits_for_a_slow_refresh(refunds):
    run, page = refunds(1)
    lost = []

    def lose_the_first_answer_and_hang_each_refresh(route):
        if route.request.method == "POST" and lost:
            route.continue_()
        elif route.request.method == "POST":
            lost.append(route.fetch())
            route.abort()

    page.route("**/run/*", lose_the_first_answer_and_hang_each_refresh)
    page.get_by_label("Message").fill("Only once.")
    button(page, "Send").click()
    expect(page.locator("#problem")).to_contain_text("safe to try again")
    button(page, "Send").dblclick()
    expect(page.get_by_label("Message")).to_have_value("")
    page.get_by_label("Message").fill("And another.")
    button(page, "Send").click()
    expect(page.get_by_label("Message")).to_have_value("")
    sent = [event.text for event in run.events(follow=False) if event.type == "message"]
    assert sent == ["Only once.", "And another."]


def test_complete_asks_for_an_outcome_and_takes_json_and_a_sleep_can_be_woken(fleet, visit):
    run = fleet.start(batch(call("webhook"), call("sleep", seconds=999)), "Done.")
    page = visit(f"{fleet.site}/run/{run.id}")
    for typed, said in [("", "Give the outcome"), ('{"signed": tru}', "looks like JSON")]:
        page.get_by_label("Reason or outcome").fill(typed)
        button(page, "Complete").click()
        expect(page.locator("#problem")).to_contain_text(said)
    page.get_by_label("Reason or outcome").fill('{"signed": true}')
    button(page, "Complete").click()
    button(page, "Wake").click()
    assert fleet.finish(run).outputs == [{"signed": True}, "The wait is over."]
    expect(page.locator(".verdict", has_text="Woken by ann")).to_be_visible()


def test_cancel_asks_first_and_keeps_who_did_it(refunds):
    run, page = refunds(1)
    page.confirms = False
    button(page, "Cancel run").click()
    assert len(page.asked) == 1 and run.status == "waiting"
    page.confirms = True
    button(page, "Cancel run").click()
    expect(page.locator(".why")).to_have_text("It was cancelled by ann.")


def test_resume_says_what_is_needed_and_a_sub_agents_card_says_who_asks(fleet, visit):
    child = fleet.script(call("echo"), call("echo"), call("gated", tag=unique()), "Child done.")
    run = fleet.start(call("helper", prompt=child), "Done.", agent="thrifty")
    reaches(run, "paused")
    page = visit(f"{fleet.site}/run/{run.id}")
    for typed, said in [("", "has spent 3 turns"), ("many", "must be a number"), ("2", "has spent 3 turns")]:
        page.get_by_label("Budget in turns").fill(typed)
        button(page, "Resume").click()
        expect(page.locator("#problem")).to_contain_text(said)
    page.get_by_label("Budget in turns").fill("1,000")
    page.get_by_label("Budget in dollars").fill("$5")
    button(page, "Resume").click()
    expect(page.locator(".pending")).to_contain_text(f"Asked by the sub-agent helper, whose task is: {child}")
    page.mouse.move(0, 0)
    button(page, "Approve").press("Enter")
    assert run.result(PATIENCE) == "Done." and run.info().budget.items() >= {"turns": 1000, "usd": 5}.items()


def test_figures_are_read_as_people_type_them():
    right = {
        "1 000": 1000,
        "2.5M": 2.5e6,
        "80k tokens": 8e4,
        "1.000.000": 1e6,
        "1e6": 1e6,
        "2,50": 2.5,
        "1,000.50": 1000.5,
    }
    assert {typed: figure("usd", typed) for typed in right} == right
    for typed in ("1.000", "0", "-1", "1,2,3", "nan", "$"):
        with pytest.raises(InvalidInput, match=r"thousands|above zero"):
            figure("turns", typed)


def test_a_selection_of_sixty_is_decided_at_once(refunds):
    run, page = refunds(60)
    page.get_by_label("Select all").check()
    page.get_by_label("Select refund(amount=203)").uncheck()
    button(page, "Approve selected").click()
    expect(page.locator(".verdict.approved")).to_have_count(59)
    assert page.asked == ["Approve the 59 selected calls?"]
    assert [made.arguments for made in run.pending()] == [{"amount": 203}]


def test_a_page_says_when_it_is_not_live_and_comes_back(own, visit):
    own.worker()
    run, port = own.start(call("refund", amount=500), "Done."), free_port()
    page = visit(f"{flower(own, port=port)}/run/{run.id}")
    notice = page.locator("#offline")
    expect(button(page, "Approve")).to_be_visible()
    for stop, start, said in [
        (lambda: page.route("**/run/*", lambda route: None, times=1), lambda: None, "slow"),
        (
            lambda: page.context.set_offline(True),
            lambda: page.context.set_offline(False),
            "cannot be reached",
        ),
        (lambda: own.flower.kill(), lambda: flower(own, port=port), "cannot be reached"),
        (own.redis.kill, own.redis.start, "Redis"),
    ]:
        stop()
        expect(notice).to_contain_text(said)
        start()
        expect(notice).to_be_hidden()
    button(page, "Approve").click()
    expect(page.locator("#status")).to_have_text("done")


def test_read_only_mode_shows_the_cards_and_has_no_buttons(fleet, visit, refunds):
    run, _ = refunds()
    page = visit(f"{flower(fleet, '--read-only')}/run/{run.id}")
    expect(page.locator(".pending")).to_have_count(3)
    assert page.locator("#live :is(button, input, textarea)").count() == 0
