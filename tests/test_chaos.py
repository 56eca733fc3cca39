"""Many runs under seeded faults. CHAOS_SEEDS=1,2,3 runs the long form."""

import contextlib
import itertools
import json
import os
import random
import signal
import time
from collections import Counter

import pytest

from celeriac import Budget, Conflict
from celeriac.testing import Error, Reply, batch, call
from celeriac.testing.buckets import Buckets
from celeriac.testing.waiting import wait_until
from support.cluster import Cluster
from support.fleet import Fleet, until

SEEDS = [int(seed) for seed in os.environ.get("CHAOS_SEEDS", "").split(",") if seed]
ROUNDS = 3
FAULTS = ("kill", "freeze", "restart_redis", "drop_messages", "double_messages")
CLUSTER_FAULTS = ("kill", "fail_over", "move_slot", "freeze", "drop_messages", "double_messages")
WEIGHTS = {"read": 8, "write": 8, "upsert": 4, "gated": 2, "helper": 2, "two_at_once": 2, "keyed": 2}
UNSAFE = ("write", "gated", "two_at_once")
long_form = pytest.mark.skipif(not SEEDS, reason="set CHAOS_SEEDS to run the long form")


class Chaos:
    def __init__(self, fleet, seed):
        self.fleet, self.random, self.runs = fleet, random.Random(seed), []
        self.workers = [fleet.worker(), fleet.worker(), fleet.worker("-P", "prefork", "-c", "3")]
        fleet.app.set_budget("acme", Budget(turns=10**6))
        fleet.claude.limits = Buckets({"requests": 6000}, filled=0.01)
        self.victims, self.scheduled, self.noisy, self.bulk = [], [], [], {}
        self.planned, self.sent, self.cancelled, self.api_errors = {}, {}, set(), 0

    def start_run(self):
        name, rounds = f"run{len(self.runs)}", []
        for turn in range(ROUNDS):
            tools = self.random.choices([*WEIGHTS], [*WEIGHTS.values()], k=self.random.randint(1, 5))
            # A tag's first letter is its key.
            tags = (f"{self.random.choice('abc')}.{name}.{turn}.{n}" for n in itertools.count())
            rounds.append(list(zip(tools, tags, strict=False)))
        faults = [
            Error(),
            Error(500, "api_error"),
            "reset",
            "eof",
            Error(429, "rate_limit_error", headers={"retry-after": "0.1"}),
        ]
        trouble = {turn: self.random.choice(faults) for turn in range(ROUNDS) if self.random.random() < 0.15}
        calls = [[self.invocation(tool, tag) for tool, tag in planned] for planned in rounds]

        def script(transcript):
            content = batch(*calls[transcript.turn]) if transcript.turn < ROUNDS else f"{name} done"
            fault = trouble.pop(transcript.turn, None)
            self.api_errors += bool(fault)
            return fault if isinstance(fault, Error) else Reply(content, seconds=0.05, breaks_with=fault)

        self.runs.append(
            self.fleet.start(script, id=name, tenant="acme", priority=self.random.choice([0, 0, 1]))
        )
        self.planned[name] = [planned for one_round in rounds for planned in one_round]

    def start_others(self):
        shop, prompt = self.fleet.shop, self.fleet.script("Done.")
        self.scheduled.append(shop.reader.s(prompt).apply_async(countdown=self.random.uniform(0, 3)).id)
        self.scheduled.append(shop.reader.s(prompt).delay().id)
        self.noisy.append(self.fleet.start(Reply("Done.", seconds=self.random.uniform(0, 1)), agent="noisy"))

        self.start_bulk()

    def start_bulk(self):
        """A map whose items are programs, streamed or in batches."""
        tags = [f"bulk{len(self.bulk)}.{n}" for n in range(3)]
        code = "try:\n    await write(tag={0!r}, seconds=0.1)\nexcept RuntimeError:\n    pass\n"
        code += "await read(tag='r{0}')"
        prompts = [
            self.fleet.script(call("run_code", code=code.format(tag)), lambda t: t.results[0]) for tag in tags
        ]
        self.bulk[self.fleet.shop.programmer.map(prompts, economy=self.random.random() < 0.5)] = tags

    def invocation(self, tool, tag):
        if tool == "helper":
            return call(tool, prompt=self.fleet.script(call("read", tag=tag), lambda t: t.results[0]))
        lengths = [0.02, 0.1] if tool in ("two_at_once", "keyed") else [0, 0.05, 0.3, 1]
        return call(tool, tag=tag, seconds=self.random.choice(lengths))

    def act_as_people(self):
        for run in self.fleet.app.runs(status="waiting", agent="clerk"):
            for waiting in run.pending():
                with contextlib.suppress(Conflict):
                    run.approve(waiting.id)

    def steer(self):
        run = self.random.choice(self.runs[-10:])
        if self.random.random() < 0.5:
            run.cancel()
            self.cancelled.add(run.id)
        self.sent.setdefault(run.id, []).append(f"message {sum(map(len, self.sent.values()))}.")
        for _ in range(2):
            run.send(self.sent[run.id][-1], id=self.sent[run.id][-1])

    @contextlib.contextmanager
    def busy_worker(self):
        """One that is in the middle of a call, so that the fault is sure to hit something."""
        gate = f"victim{len(self.victims)}"
        run = self.fleet.start(batch(call("read", tag=gate, gate=gate), call("sleep", seconds=0)), "Done.")
        self.victims.append(run)
        self.fleet.noted(f"start {gate}")
        [name] = until(lambda: [made.worker for made in run.calls()[:1] if made.state == "running"])
        yield next((worker for worker in self.workers if worker.name == name), self.workers[0])
        self.fleet.open(gate)

    def kill(self):
        with self.busy_worker() as worker:
            worker.kill()
        self.workers[self.workers.index(worker)] = self.fleet.worker(*worker.flags, wait=False)

    def freeze(self):
        """Long enough to be replaced: without its subscription, a worker looks dead within seconds."""
        with self.busy_worker() as worker:
            worker.signal(signal.SIGSTOP)
            self.fleet.redis.client.client_kill_filter(_type="pubsub")
            time.sleep(3.5)  # The length of the fault, and no wait for anything.
        worker.signal(signal.SIGCONT)

    def restart_redis(self):
        self.fleet.redis.kill()
        self.fleet.redis.start()

    def fail_over(self):
        with self.busy_worker():
            self.fleet.redis.fail_over()

    def move_slot(self):
        with self.busy_worker():
            self.fleet.redis.move_slot(lambda: time.sleep(self.random.uniform(0, 3)))  # The fault's length.

    def tamper(self, change):
        """With the messages that gather while every worker is stopped."""
        for worker in self.workers:
            worker.signal(signal.SIGSTOP)
        for _ in range(4):
            self.start_run()
        for queue in ("shop.turns", "shop.tools"):
            change(self.fleet.redis.client, self.fleet.app.binding.locate().queue_prefix + queue)
        for worker in self.workers:
            worker.signal(signal.SIGCONT)

    def drop_messages(self):
        """Those of jobs. A notice is an ordinary task, and its message is all there is of it."""

        def drop(client, queue):
            for message in client.lrange(queue, 0, -1):
                if json.loads(message)["headers"]["task"] != "notice":
                    client.lrem(queue, 1, message)

        self.tamper(drop)

    def double_messages(self):
        self.tamper(
            lambda client, queue: [client.lpush(queue, message) for message in client.lrange(queue, 0, -1)]
        )

    def play(self, runs, faults, patience, kinds):
        schedule = [getattr(self, kinds[n % len(kinds)]) for n in range(faults)]
        self.random.shuffle(schedule)
        for done, fault in enumerate(schedule, 1):
            self.start_run()
            while len(self.runs) < runs * done / faults:
                self.start_run()
            self.start_others()
            self.steer()
            self.act_as_people()
            time.sleep(self.random.uniform(0.2, 1))  # The gap between faults.
            fault()

        def all_done():
            self.act_as_people()
            done = {run.id for run in self.fleet.app.runs(status="done", limit=9999)}
            return {run.id for run in self.runs + self.victims + self.noisy + [*self.bulk]} | {
                *self.scheduled
            } <= done

        wait_until(all_done, "every run to end", patience)
        self.fleet.noted(*(f"notice {run.id} done" for run in self.noisy))

    def check_limits(self, groups):
        """Among calls that ran once and returned: a frozen worker's code goes on after it is replaced."""
        running, most = Counter(), Counter()
        for edge, _, tag in (entry.partition(" ") for entry in self.fleet.ledger):
            if group := groups.get(tag):
                running[group] += 1 if edge == "start" else -1
                most[group] = max(most[group], running[group])
        assert most and all(count <= (2 if group == "two_at_once" else 1) for group, count in most.items())

    def check(self):
        started = Counter(
            entry.removeprefix("start ") for entry in self.fleet.ledger if entry.startswith("start ")
        )
        self.fleet.audit()
        assert self.fleet.claude.rejected == [] and self.api_errors
        limited = {}
        for run in self.runs:
            assert run.result(0) == f"{run.id} done"
            calls, messages = run.calls(), run.messages()
            ended = Counter(event.call_id for event in run.events() if event.type == "call_ended")
            results = [block for m in messages for block in m["content"] if block["type"] == "tool_result"]
            told = [item for result in results for item in json.loads(result["content"])]
            for (tool, tag), made, item in zip(self.planned[run.id], calls, told, strict=True):
                assert ended[made.id] == 1, f"{tag} has {ended[made.id]} outcomes"
                assert (item.get("output"), item.get("error")) == (made.output, made.error)
                unsafe = tool in UNSAFE
                if tool in ("two_at_once", "keyed") and made.output and made.attempt == 1:
                    limited[tag] = tag[0] if tool == "keyed" else tool
                excuses = (
                    ["unknown"] * unsafe
                    + ["crashed"] * (made.attempt >= 4)
                    + ["cancelled"] * (run.id in self.cancelled)
                )
                assert (made.output == tag and started[tag]) or made.failure in excuses, made
                assert not unsafe or started[tag] <= 1, f"{tag} ran twice"
            for text in self.sent.get(run.id, ()):
                assert json.dumps(messages).count(text) == 1
        self.check_limits(limited)
        for run, tags in self.bulk.items():
            for tag, answer in zip(tags, run.result(0), strict=True):
                assert started[tag] <= 1 and (answer == f"r{tag}" or "died each" in answer), answer
        in_batches = sum(run.usage.output_tokens for run in self.bulk if self.fleet.doc(run).config.economy)
        assert in_batches == self.fleet.claude.billed["batch", "output_tokens"]
        spent = self.fleet.app.usage(tenant="acme")
        assert spent.tokens == sum(run.usage.tokens for run in self.runs)
        assert (
            self.fleet.app.delete(tenant="acme") == len(self.runs)
            and self.fleet.app.usage(tenant="acme") == spent
        )
        assert [len(self.fleet.app.run(id).messages()) for id in self.scheduled] == [2] * len(self.scheduled)


def survive(fleet, seed, runs, faults, patience=120, kinds=FAULTS):
    chaos = Chaos(fleet, seed)
    chaos.play(runs, faults, patience, kinds)
    chaos.check()


def test_short(own):
    survive(own, seed=0, runs=50, faults=10)


@pytest.mark.slow
def test_short_on_a_cluster(tmp_path):
    with Fleet(tmp_path, redis=Cluster(tmp_path)) as fleet:
        survive(fleet, seed=0, runs=20, faults=3, kinds=CLUSTER_FAULTS)


@long_form
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", SEEDS or [1])
def test_long_on_a_cluster(tmp_path, seed):
    with Fleet(tmp_path, redis=Cluster(tmp_path)) as fleet:
        survive(fleet, seed, runs=200, faults=24, kinds=CLUSTER_FAULTS)


@long_form
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", SEEDS or [1])
def test_long(own, seed):
    if seed % 2:
        own.keep_history(f"sqlite:///{own.folder}/runs.db")
    survive(own, seed, runs=200, faults=30)


@pytest.mark.parametrize(
    ("safeguard", "fault", "sign"),
    [("fencing", "freeze", "open is|every run to end"), ("rescuer", "kill", "every run to end")],
)
@pytest.mark.slow
def test_it_fails_without(own, safeguard, fault, sign):
    own.mutate(safeguard)
    with pytest.raises((AssertionError, TimeoutError), match=sign):
        survive(own, seed=0, runs=8, faults=2, patience=15, kinds=[fault])
    own.claude.rejected.clear()
