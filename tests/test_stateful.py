"""Seeded walks through every feature at once, over many runs. STATEFUL_SEEDS=1,2,3 runs other seeds."""

import contextlib
import itertools
import json
import os
import random
from collections import Counter

import pytest

from celeriac import Budget, Conflict, NotFound
from celeriac.testing import Reply, batch, call
from celeriac.testing.buckets import Buckets
from celeriac.testing.waiting import wait_until
from support import mix

SEEDS = [int(seed) for seed in os.environ.get("STATEFUL_SEEDS", "0,1").split(",")]
TOOLS = {"plain": 3, "read": 3, "pair": 8, "paced": 1, "tenant": 2, "keyed": 3, "keyed_gated": 1, "gated": 1}
TOOLS |= {"late": 0.3, "flaky": 0.5, "webhook": 0.5, "sleep": 0.5, "helper": 1.5, "each": 0.5}


class Walk:
    """Each method in `RULES` is something that a user might do next. A feature joins with a rule and a
    check."""

    RULES = {
        "start": 10,
        "decide": 8,
        "send": 2,
        "cancel": 1,
        "cancel_call": 1,
        "resume": 1,
        "fork": 1,
        "prune": 0.2,
    }
    RULES |= {"move": 0.5, "audit": 0.2, "interrupt": 1, "delete": 0.3, "upgrade": 0.5, "ration": 0.5}

    def __init__(self, fleet, seed):
        self.fleet, self.seed, self.random = fleet, seed, random.Random(seed)
        fleet.claude.script, fleet.claude.limits = self.reply, Buckets({"requests": 12_000}, filled=0.01)
        self.serial = itertools.count()
        self.runs, self.sent, self.turns_allowed, self.rate_starts = [], {}, {}, {}

    def reply(self, transcript):
        """The same prompt and turn give the same calls. Tags are new each time, so a fork's are its own."""
        tenant, depth, _ = transcript.prompt.split()
        chance = random.Random(f"{self.seed} {transcript.prompt} {transcript.turn}")
        if transcript.turn >= 3 - int(depth) or chance.random() < 0.1:
            return "Done."
        names = chance.choices(list(TOOLS), list(TOOLS.values()), k=chance.randint(1, 6))
        calls = [self.invocation(name, tenant, int(depth), chance) for name in names]
        return Reply(batch(*calls), seconds=chance.choice([0, 0, 0, 0.05]))

    def invocation(self, name, tenant, depth, chance):
        if name == "sleep":
            return call(name, seconds=chance.choice([0, 0.2]))
        if name == "each":
            tags = [f"read/{next(self.serial)}" for _ in range(40)]
            return {"name": "read", "each": {"argument": "tag", "values": tags}}
        if name == "helper" and not depth:
            return call(name, prompt=f"{tenant} 1 {chance.random()}")
        name = "plain" if name == "helper" else name
        key = f"key{chance.choice('AB')}"
        group = {"tenant": f"tenant{tenant}", "keyed": key + tenant, "keyed_gated": key + tenant}.get(
            name, name
        )
        tag = f"{group}/{next(self.serial)}"
        if name in ("flaky", "webhook"):
            return call(name, tag=tag)
        return call(name, tag=tag, seconds=0.15 if name == "late" else chance.choice([0, 0.005, 0.01]))

    def some_run(self):
        return self.random.choice(self.runs[-15:])

    def start(self):
        tenant, agent = self.random.choice("AB"), self.random.choices(["clerk", "thrifty"], [4, 1])[0]
        prompt = f"{tenant} 0 {self.random.random()}"
        own = {"tenant": tenant, "priority": self.random.choice([0, 0, 1, -1]), "labels": {"agent": agent}}
        self.runs.append(getattr(self.fleet.shop, agent).start(prompt, context={"tenant": tenant}, **own))

    def decide(self, run=None):
        run = run or self.some_run()
        for waiting in run.pending():
            if waiting.why == "deferred":
                run.complete(waiting.id, waiting.arguments["tag"])
            elif waiting.why == "lost" or self.random.random() < 0.3:
                run.deny(waiting.id)
            else:
                edit = self.random.choice([None, {"seconds": 0.001}])
                run.approve(waiting.id, arguments=edit)
                run.approve(waiting.id, arguments=edit)  # As a webhook might.

    def send(self, interrupt=False):
        run, text = self.some_run(), f"message {next(self.serial)}."
        for _ in range(2):
            run.send(text, id=text, interrupt=interrupt)
        self.sent.setdefault(run.id, []).append(text)

    def interrupt(self):
        self.send(interrupt=True)

    def delete(self):
        if len(self.runs) > 5:
            self.runs.pop(self.random.randrange(-5, 0)).delete()

    def upgrade(self):
        self.some_run().upgrade()

    def ration(self):
        """Leaves a tenant only a few more turns."""
        tenant = self.random.choice("AB")
        spent = self.fleet.app.usage(tenant=tenant).total.turns
        self.fleet.app.set_budget(tenant, self.random.choice([None, Budget(turns=spent + 10)]))

    def cancel(self):
        run = self.some_run()
        run.cancel()
        assert all(child.status in ("done", "failed", "cancelled") for child in run.children())

    def cancel_call(self):
        run = self.some_run()
        for made in [made for made in run.calls() if made.state != "done"][:1]:
            run.cancel(made.id)

    def resume(self, run=None):
        run = run or self.some_run()
        info = run.info()
        assert info.usage.turns <= info.budget["turns"], f"run {run.id} is over its budget"
        run.resume(Budget(turns=info.budget["turns"] + mix.FEW_TURNS))

    def fork(self):
        run = self.some_run()
        if run.status == "done":
            self.runs.append(run.fork(self.random.randint(0, run.info().turn)))

    def prune(self):
        self.check_runs([run for run in self.runs if run.status == "cancelled"])
        self.fleet.app.prune(status="cancelled")

    def move(self):
        """Out of Redis and back."""
        run = self.some_run()
        if run.status == "cancelled":
            saved, before = run.export(), (run.messages(), run.calls())
            self.prune()
            back = self.fleet.app.import_run(saved)
            assert (back.messages(), back.calls()) == before

    def audit(self):
        self.fleet.audit()

    def forget_pruned(self):
        stored = set(self.fleet.app.runs(limit=10**6))
        self.runs = [run for run in self.runs if run in stored]

    def play(self, steps):
        for _ in range(5):
            self.start()
        for rule in self.random.choices(list(self.RULES), list(self.RULES.values()), k=steps):
            with contextlib.suppress(Conflict, NotFound):  # The run moved on, or a call was discarded.
                getattr(self, rule)()
            if rule in ("prune", "move"):
                self.forget_pruned()
        for tenant in "AB":
            self.fleet.app.set_budget(tenant, None)
        wait_until(self.has_come_to_rest, "every run to end", 120)

    def has_come_to_rest(self):
        self.check_limits()
        live = [run for run in self.runs if run.status not in ("done", "cancelled")]
        for run in live:
            with contextlib.suppress(Conflict):
                self.resume(run) if run.status == "paused" else self.decide(run)
        return not live

    def check_limits(self):
        running = Counter()
        for step, tag in (entry.split() for entry in self.fleet.ledger):
            group = tag.partition("/")[0]
            running[group] += {"start": 1, "end": -1}.get(step, 0)
            assert running[group] <= mix.MOST_AT_ONCE.get(group, 10**6), f"{group} is over its limit"

    def check_runs(self, runs):
        started = Counter(entry.split()[1] for entry in self.fleet.ledger if entry.startswith("start"))
        for run in runs:
            self.check_runs(run.children())
            events, calls = list(run.events(follow=False)), run.calls()
            self.rate_starts |= {
                (e.call_id, e.attempt): e.at for e in events if e.type == "call_started" and e.name == "paced"
            }
            queued, ended = (
                Counter(e.call_id for e in events if e.type == kind) for kind in ("call_queued", "call_ended")
            )
            for made in calls:
                assert made.state == "done" and ended[made.id] == queued[made.id] <= 1, made
                self.check_call(made, started[made.arguments.get("tag")])
            self.check_order(calls)
            if run.status == "done":
                said = json.dumps(run.messages())
                assert all(said.count(text) == 1 for text in self.sent.get(run.id, ()))
                assert run.usage.turns <= run.info().budget["turns"]

    def check_call(self, made, starts):
        assert made.name not in mix.UNSAFE or starts <= 1, f"{made} ran twice"
        if "gated" in made.name and starts:
            assert made.decisions[0].decision == "approved", f"{made} ran unapproved"
        if made.failure:
            assert made.failure in ("cancelled", "denied") or (made.name, made.failure) == (
                "late",
                "unknown",
            ), made
        elif "tag" in made.arguments:
            assert made.output == made.arguments["tag"]

    def check_order(self, calls):
        for key in ("keyA", "keyB"):
            asked = [
                f"start {made.arguments['tag']}" for made in calls if key in made.arguments.get("tag", "")
            ]
            began = [entry for entry in self.fleet.ledger if entry in asked] if len(asked) > 1 else []
            assert began == [entry for entry in asked if entry in began]

    def check(self):
        self.check_limits()
        self.check_runs(self.runs)
        assert self.fleet.app.count(tenant="A") + self.fleet.app.count(tenant="B") == self.fleet.app.count()
        starts = sorted(self.rate_starts.values())
        assert all(later - first >= 1000 for first, later in zip(starts, starts[mix.RATE :], strict=False))
        self.audit()
        self.fleet.app.prune(older_than=0)
        assert not any(
            self.fleet.redis.client.keys(f"celeriac:*:{kind}:*") for kind in ("run", "round", "data", "index")
        )


def walk(fleet, seed):
    fleet.serve(mix)
    walker = Walk(fleet, seed)
    fleet.add_workers(2)
    walker.play(steps=300)
    walker.check()
    assert not any("failed in Redis" in worker.log or "Traceback" in worker.log for worker in fleet.workers)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_any_mix_keeps_the_promises(own, seed):
    walk(own, seed)


@pytest.mark.slow
def test_it_finds_a_limit_that_forgets_whom_it_let_in(own):
    """The fault needs two ops to meet in one batch, which the first walk nearly always brings about."""
    own.serve(mix).mutate("saved_limits")
    own.add_workers(2)
    walker = Walk(own, 0)
    own.claude.limits, walker.RULES = None, {"start": 1}  # The fuller the batches, the sooner.
    with pytest.raises(AssertionError, match=r"over its limit|(taken|starts):"):
        for _ in range(20):
            walker.play(steps=60)
