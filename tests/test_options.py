"""Every option on every kind of tool, on every pool: it is honoured, or it is refused."""

import concurrent.futures
import itertools
import sys

import pytest

from celeriac import Celeriac, DefinitionError
from celeriac.testing import Reply, batch, call
from celeriac_workers.tools.options import ToolOptions
from support import kinds
from support.fleet import PATIENCE, pending, until
from support.servers import free_port, listening

POOLS = {
    "ours": (),
    "prefork": ("-P", "prefork", "-c", "12"),
    "threads": ("-P", "threads", "-c", "50"),
    "gevent": ("-P", "gevent", "-c", "50"),
}
REFUSED = {
    "agent_queue",
    *(f"sleep_{option}" for option in "queue timeout idempotent on_lost concurrency per key".split()),
    "sleep_input_examples",  # They do not fit it.
    *(f"{kind}_type" for kind in kinds.KINDS),  # It allows no name but Claude's own.
}


class Trial:
    """One tool. Each method is an option, and asserts that it took effect."""

    def __init__(self, fleet, kind, option):
        self.fleet, self.kind, self.name = fleet, kind, f"{kind}_{option}"

    def call(self, suffix="", gate=""):
        if self.kind == "sleep":
            return call(self.name, seconds=0)
        prompt = f"{self.name}{suffix} {gate}".strip()
        self.fleet.scripts[prompt] = [lambda t: call(t.body["tools"][0]["name"], prompt=prompt), self.pass_on]
        return call(self.name, prompt=prompt)

    def pass_on(self, transcript):
        """A sub-agent answers as its tool did, and fails if that did."""
        return Reply("", "refusal") if transcript.tool_results[0].get("is_error") else transcript.results[0]

    def start(self, *calls, tenant="a", **reply):
        return self.fleet.start(
            Reply(batch(*calls), **reply), "Done.", agent=self.name, context={"tenant": tenant}
        )

    def outcomes(self, run):
        run.result(PATIENCE)
        return run.calls()

    def assert_one_at_a_time(self, *runs):
        assert not any(made.failure for run in runs for made in self.outcomes(run))
        steps = [entry.split()[0] for entry in self.fleet.ledger if f" {self.name}" in entry]
        assert steps == ["start", "end"] * 3

    def description(self):
        offered = self.fleet.finish(self.start(self.call())).body["tools"][0]
        assert (offered["name"], offered["description"]) == (self.name, "Described.")

    def strict(self):
        offered = {tool["name"]: tool for tool in self.fleet.finish(self.start(self.call())).body["tools"]}
        assert offered[self.name].items() >= kinds.OPTIONS[self.name.removeprefix(f"{self.kind}_")].items()

    defer_loading = input_examples = strict

    def allowed_callers(self):
        assert "only from" in self.outcomes(self.start(self.call()))[0].error

    def queue(self):
        assert self.outcomes(self.start(self.call()))[0].worker == self.fleet.workers[1].name

    def timeout(self):
        assert "timed out" in self.outcomes(self.start(self.call(gate="never")))[0].error

    def retries(self):
        [made] = self.outcomes(self.start(self.call("!")))
        assert (made.failure, made.attempt) == (None, 1 if self.kind == "sleep" else 2)

    def read_only(self):
        released = []
        run = self.start(
            self.call(), hold=lambda: released or self.kind == "agent"
        )  # A run never starts early.
        until(lambda: any(event.type == "call_ended" for event in run.events(follow=False)))
        released.append(True)
        assert not self.outcomes(run)[0].failure

    def idempotent(self):
        [made] = self.outcomes(self.start(self.call(gate="never")))
        assert (made.failure, made.attempt) == ("timeout", 2)

    def approval(self):
        run = self.start(self.call())
        [asked] = pending(run)
        assert f"start {self.name}" not in self.fleet.ledger
        run.approve(asked.id)
        assert not self.outcomes(run)[0].failure

    def on_lost(self):
        run = self.start(self.call(gate="never"))
        run.complete(pending(run)[0].id, "By hand.")
        assert self.outcomes(run)[0].output == "By hand."

    def concurrency(self):
        self.assert_one_at_a_time(self.start(self.call("1"), self.call("2")), self.start(self.call("3")))

    key = concurrency

    def rate(self):
        first, second = (
            e.at for e in self.start(self.call(), self.call()).events() if e.type == "call_started"
        )
        assert second - first >= 1000

    def per(self):
        runs = [
            self.start(self.call(str(n), gate=self.name), tenant=tenant) for n, tenant in enumerate("aab")
        ]
        until(
            lambda: (
                sorted(str(made.why == "limit") for run in runs for made in run.calls())
                == ["False", "False", "True"]
            )
        )
        self.fleet.noted(f"start {self.name}2")
        self.fleet.open(self.name)
        assert not any(self.outcomes(run)[0].failure for run in runs)


def test_the_table_has_every_option():
    assert {*kinds.OPTIONS, "name"} == set(ToolOptions.__annotations__)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.slow
def test_each_option_is_honoured_or_refused(own, pool, monkeypatch):
    port = free_port()
    server = own.spawn(sys.executable, "-m", "support.kinds", port)
    own.env["MCP_URL"] = f"http://127.0.0.1:{port}/mcp"
    monkeypatch.setenv("MCP_URL", own.env["MCP_URL"])
    own.serve(kinds)
    server.wait_for(lambda: listening(port), "the MCP server")
    for worker in [
        own.worker(*flags, wait=False)
        for flags in (("-X", "gpu", *POOLS[pool]), ("-Q", "gpu", *POOLS[pool], "-c", "1"))
    ]:
        own.ready(worker)
    assert own.shop.refused == REFUSED
    table = [
        (kind, option)
        for option, kind in itertools.product(kinds.OPTIONS, kinds.KINDS)
        if f"{kind}_{option}" not in REFUSED
    ]
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        trials = {
            f"{kind}_{option}": threads.submit(getattr(Trial(own, kind, option), option))
            for kind, option in table
        }
    own.open("never")
    assert {name: repr(trial.exception()) for name, trial in trials.items() if trial.exception()} == {}


def test_a_name_for_all_of_a_servers_tools_is_refused():
    with pytest.raises(DefinitionError, match="prefix="):
        Celeriac().mcp("http://127.0.0.1:1", name="one")


def test_a_flag_that_our_pool_cannot_honour_is_refused(own):
    assert "Add -P prefork" in own.cli("worker", "--time-limit=5", code=1)
