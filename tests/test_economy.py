"""Turns through the Message Batches API."""

import anthropic
import pytest
import redis

from celeriac import Budget, Celeriac, DefinitionError, InvalidInput, RunCancelled, RunFailed, RunPaused
from celeriac.testing import EXPIRED, Error, batch, call
from support.fleet import PATIENCE, reaches, until


def hold(fleet):
    released = []
    fleet.claude.batches.hold = lambda: released
    return lambda: released.append(True)


def test_runs_share_batches_through_tool_rounds_and_sub_agents_at_half_the_price(own):
    def start(economy):
        helped = own.script("Helped.")
        calls = batch(call("echo", value="\u2028"), call("helper", prompt=helped))
        return own.start(
            ["Looking.", calls], lambda t: "|".join(t.outputs), economy=economy, system="Be brief."
        )

    release, cheap = hold(own), [start(True) for _ in range(3)]
    own.worker()
    reaches(cheap[0], "waiting")
    until(lambda: "msgbatch_" in own.why(cheap[0])[0])
    assert "Message Batch" in cheap[0].reason and own.claude.batches.made[0].size == 3
    release()
    assert [run.result(PATIENCE) for run in cheap] == ["\u2028|Helped."] * 3
    assert {tier for tier, _ in own.claude.billed} == {"batch"}
    billed = {name: count for (_, name), count in own.claude.billed.items()}
    assert {name: sum(getattr(run.usage, name) for run in cheap) for name in billed} == billed
    assert "".join(e.text for e in cheap[0].events() if e.type == "text") == "Looking.\u2028|Helped."
    prompt = own.script("Same.")
    own.shop.elder.start(prompt).result(PATIENCE)  # So that both find the cache warm.
    half, full = (own.shop.elder.start(prompt, economy=flag) for flag in (True, False))
    assert half.result(PATIENCE) == full.result(PATIENCE)
    assert half.usage.usd == pytest.approx(full.usage.usd / 2)
    until(lambda: not own.redis.client.keys("*batched*") + own.redis.client.keys("*requests*"))


def test_expired_and_errored_requests_follow_the_usual_rules(own):
    own.worker()
    slips = [EXPIRED, Error(), Error(429, "rate_limit_error", "Slow."), "Done."]
    retried = own.start(lambda t: slips[t.attempt - 1], economy=True)
    refused = own.start(Error(400, "invalid_request_error", "No."), economy=True)
    with pytest.raises(RunFailed, match=r"No\."):
        refused.result(PATIENCE)
    assert (retried.result(PATIENCE), retried.usage.turns) == ("Done.", 1)

    errors = [Error(401, "authentication_error", "Bad key."), Error(429, "rate_limit_error", "Slow.")]
    own.claude.batches.on_create = lambda batch: errors.pop(0) if errors else None
    run = own.start("Done.", economy=True)
    with pytest.raises(RunPaused, match="Bad key"):
        run.result(PATIENCE)
    run.resume()
    assert run.result(PATIENCE) == "Done."


@pytest.mark.parametrize("mishap", ["killed", "error after making it", "error instead"])
def test_a_batch_that_nobody_heard_of_is_neither_lost_nor_paid_twice(own, mishap):
    worker, batches = own.worker(), own.claude.batches
    assert own.start("Another of the same size.", economy=True).result(PATIENCE)

    def on_create(batch):
        batches.on_create = lambda batch: None
        if mishap == "killed":
            return worker.kill()
        return Error(500 if "after" in mishap else 503, "api_error", "Oops.")

    batches.on_create, run = on_create, own.start("Done.", economy=True)
    until(lambda: batches.on_create is not on_create)
    own.worker()
    assert (run.result(PATIENCE), len(batches.made), len(own.requests(run))) == ("Done.", 2, 1)


def test_cancel_reaches_the_api_and_the_others_of_its_batch_go_on(own):
    release = hold(own)
    runs = [own.start("Done.", economy=True) for _ in range(4)]
    own.worker()
    until(lambda: "msgbatch_" in str(own.why(runs[0])))
    [first] = own.claude.batches.made
    runs[0].cancel()
    runs[1].delete()
    until(lambda: first.cancelled and len(own.claude.batches.made) > 1)
    release()
    assert [run.result(PATIENCE) for run in runs[2:]] == ["Done."] * 2 and len(own.claude.requests) == 2
    with pytest.raises(RunCancelled):
        runs[0].result()


def test_a_reply_that_nobody_waits_for_is_counted_and_a_message_waits_for_the_next_turn(own):
    release = hold(own.keep_history(f"sqlite:///{own.folder}/runs.db"))
    dropped, sent, _ = (own.start("One.", lambda t: t.text, economy=True, tenant="t") for _ in range(3))
    own.worker()
    until(lambda: "msgbatch_" in str(own.why(dropped)))
    dropped.cancel()
    later = own.start("Done.")
    until(lambda: not own.in_redis(later))  # By now the cancelled run would have left too.
    sent.send("And this?")
    release()
    assert sent.result(PATIENCE) == "And this?"
    assert [message["role"] for message in sent.messages()] == ["user", "assistant"] * 2
    assert (dropped.usage.turns, own.app.usage(tenant="t").total.turns) == (1, 4)


def test_budgets_hold_while_turns_are_in_a_batch(own):
    own.worker()
    own.claude.script = ["Done."]
    run = own.shop.reader.map(map(str, range(20)), economy=True, budget=Budget(turns=6))
    with pytest.raises(RunPaused):
        run.result(PATIENCE)
    assert len(own.claude.requests) == 6
    own.app.set_budget("t", Budget(turns=3))
    runs = [own.shop.reader.start("Hi", tenant="t", economy=True) for _ in range(6)]
    until(lambda: sorted(run.status for run in runs) == ["done"] * 3 + ["paused"] * 3)
    assert len(own.claude.requests) == 9


def test_each_tenants_key_has_its_own_batch_and_no_secret_is_stored(celeriac_harness, celeriac_redis):
    app, seen = Celeriac("keys"), []
    servers = [
        {"type": "url", "name": "m", "url": "https://example.com/mcp", "authorization_token": "sesame"}
    ]
    toolset = {"type": "mcp_toolset", "mcp_server_name": "m"}
    agent = app.agent("a", economy=True, mcp_servers=servers, tools=[toolset])
    app.before_turn(lambda turn: seen.append(turn.run_id))
    harness = celeriac_harness(app, lambda t: t.body["mcp_servers"][0]["authorization_token"][:3])
    app.registry.client = lambda tenant: anthropic.Anthropic(base_url=harness.claude.url, api_key=tenant)
    app.registry.claude.reset()
    with redis.Redis.from_url(celeriac_redis) as client:
        stored = []
        harness.claude.batches.on_create = lambda _: stored.extend(
            map(client.hvals, client.keys("*:requests:*"))
        )
        runs = [agent.start("Hi", tenant=tenant) for tenant in "aab"]
        assert [run.result(PATIENCE) for run in runs] == ["ses"] * 3
    assert {made.key[-1] for made in harness.claude.batches.made} == {"a", "b"}
    assert stored and "sesame" not in str(stored) and len(seen) == 3


def test_what_batches_cannot_do_is_refused_at_the_start(fleet):
    app = Celeriac("cloud", fleet.url, client=lambda: anthropic.AnthropicBedrock(aws_region="us-east-1"))
    with pytest.raises(InvalidInput, match="AnthropicBedrock has no Message Batches"):
        app.agent("a").start("Hi", economy=True)
    with pytest.raises(DefinitionError, match="no speed="):
        app.agent("b", economy=True, speed="fast")
    assert app.runs() == []
    app.binding.disconnect()
