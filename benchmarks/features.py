"""Cases of `--scale` for maps, programs and history."""

import json
import os
import resource
import time

import sqlalchemy as sql

from benchmarks import servers
from benchmarks.scale import case, command, pages, timed
from benchmarks.systems import ours
from benchmarks.work import prompt
from celeriac import Celeriac
from celeriac.history import tables
from celeriac.testing import Reply, ScriptedClaude, call
from celeriac.testing.waiting import wait_until


def until(condition):
    """At a pace that takes nothing from what is measured."""
    while not condition():
        time.sleep(0.25)


def redis_seconds(lab):
    info = lab.redis.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


def _map(lab, sizes, economy):
    with ScriptedClaude(
        lambda t: str(t.results[0]) if t.turn else call("look_up", value=int(t.prompt)), strict=False, keep=0
    ) as claude:
        os.environ.update(claude.env)
        workers = lab.workers(1)
        for size in sizes:
            claude.billed.clear()
            began, cpu, memory = time.monotonic(), redis_seconds(lab), lab.redis.info("memory")["used_memory"]
            run = ours.finder.map(map(str, range(size)), economy=economy)
            given = time.monotonic() - began
            for share in (0.3, 0.6):
                until(lambda: run.usage.turns >= 2 * share * size)  # noqa: B023
                workers += lab.workers(1)
                workers.pop(0).kill()
            until(lambda: run.status == "done")  # noqa: B023
            for index, answer in zip(range(size), run.answers(), strict=True):
                if answer.value != str(index):
                    raise RuntimeError(f"Item {index} has {answer}")
            took, cpu = time.monotonic() - began, redis_seconds(lab) - cpu
            memory = (lab.redis.info("memory")["used_memory"] - memory) / size
            weights = {
                "output_tokens": 20,
                "input_tokens": 4,
                "cache_creation_input_tokens": 5,
                "cache_read_input_tokens": 0.2,
            }
            billed = sum(
                count * weights[kind] / (1 + (tier == "batch"))
                for (tier, kind), count in claude.billed.items()
            )
            yield (
                f"{size:,}: given in {given:.1f} s, {took:.1f} s in all, {cpu:.1f} s of Redis, "
                f"{memory / 1000:.1f} kB an item; "
                f"${billed / 1e6:.2f} by the model's count, ${run.usage.usd:.2f} by ours; "
                f"`show` {command('show', run.id):.1f} s, its page {pages(lab, f'/run/{run.id}')[0]:.0f} ms"
            )
            run.delete()


@case
def map_through_two_kills(lab):
    yield from _map(lab, (10_000, 100_000), economy=False)


@case
def the_same_in_economy(lab):
    yield from _map(lab, (10_000, 100_000), economy=True)


@case
def giving_a_million_items(lab):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    ours.agent.map(["Warm up."])
    before, took = peak(), timed(lambda: ours.agent.map(f"Item {n}" for n in range(1_000_000)))
    yield f"{took:.0f} s, the caller's peak +{peak() - before:.0f} MB"


@case
def program_sizes(lab):
    def script(t):
        code = f"import asyncio\nlen(await asyncio.gather(*[refund(order=n) for n in range({t.prompt})]))"
        return str(t.results[0]) if t.turn else call("run_code", code=code)

    def run(size):
        if (answer := ours.programmer.start(str(size)).result()) != str(size):
            raise RuntimeError(answer)

    with ScriptedClaude(script, strict=False, keep=0) as claude:
        os.environ.update(claude.env)
        lab.workers(1)
        for size in (1, 1000, 10_000):
            yield f"{size:,} calls: {timed(lambda size=size: run(size), 5) * 1000:,.0f} ms"


@case
def redis_per_conversation(lab):
    def rounds(calls, size, said):
        def script(t):
            asked = [call("prose", size=size, page=t.turn * calls + n) for n in range(calls * (t.turn < 10))]
            return Reply([ours.prose(said, 100 + t.turn), *asked], seconds=said / 650)

        return f"10 rounds of {calls} results of {size:,} bytes, after {said} bytes of text", (1, script)

    words = "The order was shipped on Monday and should arrive within the week. "
    shapes = dict([*(rounds(4, size, 200) for size in (100, 1000, 2000, 6000)), rounds(1, 3000, 500)])
    shapes["A chat of 10 answers of 1.3 kB"] = (10, lambda t: Reply(ours.prose(1300, t.turn), seconds=2))
    with ScriptedClaude() as claude:
        os.environ.update(claude.env)
        lab.workers(1)
        for title, (answers, claude.script) in shapes.items():
            run = ours.scaler.start(words)
            for _ in range(answers - 1):
                run.result()
                run.send(words)
            run.result()
            keys = [
                key
                for kind in ("run", "log", "events", "round", "rounds", "data")
                for key in lab.redis.keys(f"*}}:{kind}:*")
            ]
            used = sum(lab.redis.memory_usage(key, samples=0) for key in keys)
            yield f"{title}: {used / len(json.dumps(run.messages(), separators=(',', ':'))):.2f}x"
            run.delete()


def with_history(lab):
    url = os.environ["CELERIAC_HISTORY"] = lab.enter_context(servers.Postgres()).url
    lab.callback(os.environ.pop, "CELERIAC_HISTORY")
    lab.workers(1)
    app = Celeriac(history=url)
    lab.callback(app.binding.disconnect)
    return app, app.agent("echoer", tools=[ours.echo])


@case
def memory_with_history(lab):
    app, agent = with_history(lab)
    began, peak = time.monotonic(), 0
    for done in range(100, 200_001, 100):
        for run in [agent.start(prompt(0, 0)) for _ in range(100)]:
            run.result()
        peak = max(peak, lab.redis.info("memory")["used_memory"])
        if done % 40_000 == 0:
            rate = done / (time.monotonic() - began)
            yield f"to {done:,} runs: at most {peak / 1e6:.1f} MB, {rate:.0f} runs/s"
            peak = 0
    yield f"{app.count():,} are listed"


@case
def a_million_runs_in_postgres(lab):
    """One real run, and copies of its rows over 100 tenants and a year. The real one is opened."""
    app, agent = with_history(lab)
    real = [agent.start(prompt(3, 4), tenant="t7", labels={"user": "u7"}) for _ in range(5)]
    wait_until(lambda: not lab.redis.keys("*}:run:*"), "the runs to move")
    engine = app.registry.history.database.get().engine
    moment = "started_at - n * interval '30 s'"
    own = {
        "id": "md5(n::text)",
        "run_id": "md5(n::text)",
        "root_id": "md5(n::text)",
        "tenant": "'t' || n % 100",
    }
    own |= {"value": "'u' || n % 10000", "started_at": moment, "ended_at": moment}
    own["status"] = "case when n % 50 = 7 then 'failed' else 'done' end"
    own["facts"] = f"convert_to(replace(convert_from(facts, 'UTF8'), '{real[0].id}', md5(n::text)), 'UTF8')"
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for table in (tables.runs, tables.labels, tables.exports):
            values = ", ".join(own.get(name, name) for name in table.c.keys())  # noqa: SIM118
            key = "id" if table is tables.runs else "run_id"
            source = f"{table.name}, generate_series(1, 1000000) n where {key} = '{real[0].id}'"
            connection.execute(sql.text(f"insert into {table.name} select {values} from {source}"))
        connection.execute(sql.text("vacuum analyze"))
        month = "select agent, sum(usd) from celeriac_runs where app = 'celeriac' and parent_id is null "
        month += "and started_at > now() - interval '30 days' group by agent"
        unopened = iter(real)
        for title, action in {
            "the newest 100": app.runs,
            "by tenant and status": lambda: app.runs(tenant="t7", status="failed"),
            "by label": lambda: app.runs(labels={"user": "u7"}),
            "counting a tenant's": lambda: app.count(tenant="t7"),
            "counting all": app.count,
            "opening a run": lambda: app.run(next(unopened).id).messages(),
            "`usage` for a month": lambda: app.usage(since="30d"),
            "a month's dollars in SQL": lambda: connection.execute(sql.text(month)).all(),
        }.items():
            yield f"{title}: {timed(action, 5) * 1000:.0f} ms"
    yield "the Runs page, and for a tenant: {:.0f} and {:.0f} ms".format(
        *pages(lab, "/runs", "/runs?tenant=t7")
    )
