"""Whole jobs in three ways, with a scripted model that counts tokens at four bytes each.

Each script is as thrifty as its way allows, takes its ids from what it was shown, and makes no mistake. The
model's time is simulated, and added to the measured time of the run.
"""

import json
import re
import tempfile
import time

from benchmarks import refunds
from celeriac import Celeriac, run_code
from celeriac.testing import ScriptedClaude, batch, call
from celeriac_workers.loops import engine_loop

TO_START, TOKENS_A_SECOND = 1, 60
PAGES, DOCUMENTS = 30, 40
WAYS = ("parallel calls", "batch with each", "program")


def tickets(cursor: str = "") -> dict:
    """A page of `tickets`, each with `open`, and the `next` cursor or None."""
    page = int(cursor or "0", 16) // 7919
    found = [
        {"id": page * 25 + n, "open": n % 5 == 0, "subject": "The lamp flickers when it is dimmed"}
        for n in range(25)
    ]
    return {"tickets": found, "next": f"{(page + 1) * 7919:x}" if page + 1 < PAGES else None}


def documents() -> list[str]:
    """Every contract's name."""
    return [f"contract-{n}" for n in range(DOCUMENTS)]


def read(name: str) -> str:
    """A contract's text."""
    return f"Risk {name.partition('-')[2]}. " + "The supplier shall deliver on time. " * 60


def over(way, tool, argument, values, source=None):
    if way == "parallel calls":
        return [call(tool, **{argument: value}) for value in values]
    return batch(
        {"name": tool, "each": {"argument": argument} | ({"from": source} if source else {"values": values})}
    )


def refund_late_orders(way, t):
    if way == "program":
        return str(t.results[0]) if t.turn else call("run_code", code=refunds.CODE)
    if t.turn < 2:
        return over(way, "orders", "customer", t.results[0], "customers") if t.turn else call("customers")
    if t.turn == 2 or (t.turn == 3 and t.results[0]["next_offset"]):
        return call(
            "read_result",
            ref="r2",
            search='"late":true',
            offset=t.results[0]["next_offset"] if t.turn > 2 else 0,
        )
    if t.turn > 4:
        return str(json.dumps(t.results).count('"refunded"'))
    late = re.findall(r"id\W+(\d+)\W+late\W+true", json.dumps(t.messages[5:]))
    return over(way, "refund", "order", sorted(set(map(int, late))))


def count_open_tickets(way, t):
    code = 'n, at = 0, ""\nwhile at is not None:\n    p = await tickets(cursor=at)\n'
    code += '    n, at = n + sum(t["open"] for t in p["tickets"]), p["next"]\nn'
    if way == "program":
        return str(t.results[0]) if t.turn else call("run_code", code=code)
    if t.turn and not t.results[0]["next"]:
        return str(len(re.findall(r"open\W+true", json.dumps(t.messages))))
    return call("tickets", cursor=t.results[0]["next"]) if t.turn else call("tickets")


def find_the_riskiest(way, t):
    code = "import asyncio\nnames = await documents()\n"
    code += "said = await asyncio.gather(*[assess(prompt=n) for n in names])\n"
    code += "max(int(s.split()[0]) for s in said)"
    if way == "program":
        return str(t.results[0]) if t.turn else call("run_code", code=code)
    if t.turn < 2:
        return over(way, "assess", "prompt", t.results[0], "documents") if t.turn else call("documents")
    return str(max(map(int, re.findall(r"(\d+) out of", json.dumps(t.results)))))


def assess(t):
    return (
        f"{t.results[0].split()[1][:-1]} out of 100, for its delivery terms."
        if t.turn
        else call("read", name=t.prompt)
    )


JOBS = {
    "Refund the late orders of 1,000 customers": (
        refund_late_orders,
        ["customers", "orders", "refund"],
        refunds.LATE,
    ),
    f"Crawl {PAGES} pages": (count_open_tickets, ["tickets"], PAGES * 5),
    f"Map and reduce over {DOCUMENTS} sub-agents": (
        find_the_riskiest,
        ["documents", "assess"],
        DOCUMENTS - 1,
    ),
}


def model_seconds(app, run_id):
    """Along the longest path: the sub-agents of a round work at the same time."""
    calls, seconds = app.store.calls, 0
    for _, made, turn in engine_loop.wait(calls.whole_rounds(engine_loop.wait(calls.round_ids(run_id)))):
        seconds += max((model_seconds(app, job.child) for job in made if job.child), default=0)
        seconds += TO_START + turn.usage.output_tokens / TOKENS_A_SECOND if turn.usage else 0
    return seconds


def measure(script, tools, expected, way):
    """On a new model each time, so that no way finds another's prompt in the cache."""
    with ScriptedClaude(lambda t: assess(t) if "contract" in t.prompt else script(way, t)) as claude:
        app = Celeriac(client=claude.client)
        for tool in (refunds.customers, refunds.orders, refunds.refund, tickets, documents):
            app.tool(tool)
        app.tool(app.agent("assess", tools=[read]))
        # Just enough for a search's matches, so that no way is shown more of the sweep than it must be.
        agent = app.agent("lead", tools=[*tools, *[run_code] * (way == "program")], results_bytes=20_000)
        with tempfile.TemporaryDirectory() as folder, app.local(folder=folder):
            began = time.monotonic()
            if (answer := (run := agent.start("Do the job.")).result()) != str(expected):
                raise RuntimeError(f"By {way}, the answer is {answer}")
            return run.usage, time.monotonic() - began + model_seconds(app, run.id)


def report():
    measure(*next(iter(JOBS.values())), "program")  # For the imports.
    print("| Job | Way | Requests | Tokens | Dollars | Seconds |\n|---|---|---|---|---|---|")
    for title, job in JOBS.items():
        for way in WAYS:
            usage, seconds = measure(*job, way)
            print(
                f"| {title * (way == WAYS[0])} | {way} | {usage.turns} "
                f"| {usage.tokens:,} | {usage.usd:.3f} | {seconds:.1f} |"
            )
