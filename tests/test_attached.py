"""On the user's own Celery app, workers and broker."""

import shutil
import signal
from collections import Counter
from functools import partial

import kombu
import pytest
from benchmarks import servers

from celeriac.testing import Reply, batch, call
from support import theirs
from support.fleet import PATIENCE, task_events, until
from support.servers import ROOT, RedisServer


@pytest.fixture
def rabbitmq(own):
    if not shutil.which("rabbitmq-server"):
        pytest.skip("rabbitmq-server is not installed")
    return own.enter_context(servers.rabbitmq(own.folder))


def attach(fleet, broker, backend=None):
    celery, fleet.app, fleet.shop.clerk = theirs.make(broker, backend, fleet.url)
    fleet.callback(fleet.app.binding.disconnect)
    fleet.spec = "support.theirs:app"
    fleet.env |= {"BROKER": broker} | ({"BACKEND": backend} if backend else {})
    return celery


def use_every_kind_of_task(fleet):
    calls = [
        call("shared", n=1),
        call("routed"),
        call("autoretried", succeed_on=2),
        call("autoretried", succeed_on=9),
    ]
    long_turn = Reply(batch(*calls, call("retried"), call("limited"), call("nap")), seconds=4.5)
    run = fleet.start(long_turn, "Done.")
    *ran, limited, napped = fleet.finish(run).outputs
    assert ran == [2, "special", 2, "OSError: not yet", 2]
    assert "timed out" in limited and napped == "rested"
    assert (fleet.ledger.count("autoretried 9"), run.usage.turns) == (3, 2)


@pytest.mark.parametrize(("pool", "backend"), [("prefork", True), ("threads", False), ("gevent", False)])
def test_their_tasks_are_tools_on_their_workers(own, pool, backend):
    broker = own.url.replace("/0", "/1")
    celery = attach(own, broker, broker if backend else None)
    own.worker("-P", pool, "-c", "4", "-Q", "work,special", stock=True)
    use_every_kind_of_task(own)
    if backend:
        assert not own.redis.client.from_url(broker).keys("celery-task-meta-*")
        assert celery.tasks["retried"].delay().get(PATIENCE) == 2


def test_celeriac_worker_runs_tools_on_our_pool_and_leaves_their_other_tasks_on_theirs(own):
    broker = own.url.replace("/0", "/1")
    celery = attach(own, broker, broker)
    worker = own.worker("-c", "4", "-Q", "work,special", "-E")
    until(lambda: own.redis.client.hexists("celeriac:{theirs}:shortcuts", "call:work"))
    use_every_kind_of_task(own)
    assert own.answer(call("tidy")).results == ["tidied up"]
    with task_events(own.app) as (_, state):
        assert own.answer(batch(*[call("process")] * 50)).outputs == [worker.pid] * 50
        done = Counter({("agent.turn", "SUCCESS"): 2, ("process", "SUCCESS"): 50})
        until(lambda: Counter((t.name, t.state) for t in list(state.tasks.values())) >= done)
    assert celery.tasks["process"].apply_async(priority=6).get(PATIENCE) != worker.pid

    run = own.start(call("write", tag="w", gate="go"), "Done.")
    own.noted("start w")
    worker.popen.send_signal(signal.SIGTERM)
    until(lambda: not own.redis.client.exists("celeriac:{theirs}:shortcuts"))
    own.open("go")
    assert worker.popen.wait(PATIENCE) == 0 and run.calls()[0].output == "w"


def test_on_our_pool_signals_fire_around_a_task_and_around_an_async_tool(own):
    attach(own, own.url)
    own.worker("-c", "1", env={"NOTE_SIGNALS": "1"})
    until(lambda: own.redis.client.hexists("celeriac:{theirs}:shortcuts", "call:work"))
    own.finish(own.start(call("noted"), call("process"), "Done."))
    ours = "celeriac.theirs.call"
    assert [entry for entry in own.ledger if not entry.endswith(".turn")] == [
        *(f"before {ours}", "running", f"after {ours}"),
        *(f"before {ours}", "before process", "after process", f"after {ours}"),
    ]


def test_stock_workers_get_what_our_pool_has_no_room_for_and_what_it_leaves_behind(own):
    attach(own, own.url)
    ours, stock = own.worker("-c", "1"), own.worker("-P", "threads", "-c", "4", stock=True)
    serving = partial(own.redis.client.hget, "celeriac:{theirs}:shortcuts", "call:work")
    until(lambda: (serving() or b"").count(b":") == 2)
    gated = own.start(batch(*(call("write", tag=tag, gate="go") for tag in "abc")), "Done.")
    own.noted("start a", "start b", "start c")
    own.open("go")
    own.finish(gated)
    ours.signal(signal.SIGSTOP)
    run = own.start(batch(*[call("process")] * 3), "Done.")
    ours.kill()
    assert own.finish(run).outputs == [stock.pid] * 3
    until(lambda: not own.redis.client.keys("*:shortcut:*"))


@pytest.mark.parametrize("stock", [True, False], ids=["celery worker", "celeriac worker"])
def test_turns_hold_no_slot_that_their_other_tasks_need(own, stock):
    celery, released = attach(own, own.url, own.url), []
    own.worker("-c", "2", stock=stock)
    until(lambda: own.redis.client.hexists("celeriac:{theirs}:shortcuts", "turn:work"))
    runs = [own.start(Reply("Done.", hold=lambda: released)) for _ in range(8)]
    until(lambda: len(own.claude.requests) == 8)
    assert celery.tasks["process"].delay().get(PATIENCE)
    released.append(True)
    assert [run.result(PATIENCE) for run in runs] == ["Done."] * 8


def test_a_private_name_that_has_moved_is_named_at_start(own):
    (own.folder / "newer.py").write_text(
        "from celery.worker import control\nfrom support.shop import app\ndel control._revoke\n"
    )
    own.spec = "newer:app"
    worker = own.worker(wait=False)
    assert worker.popen.wait(PATIENCE) != 0 and "no longer has celery.worker.control._revoke" in worker.log


def test_on_rabbitmq_a_run_also_survives_a_lost_message_and_a_kill(own, rabbitmq):
    celery = attach(own, rabbitmq)
    run = own.start(call("write", tag="w", seconds=0.8), "Done.")
    with celery.connection() as connection:
        assert until(lambda: connection.default_channel.queue_purge("work")) == 1
    doomed = own.worker("-c", "2", stock=True)
    own.noted("start w")
    doomed.kill()
    own.worker("-c", "4", "-Q", "work,special", stock=True)
    own.finish(run)
    assert own.ledger.count("start w") == 1
    use_every_kind_of_task(own)


def test_a_setting_that_cannot_work_is_named_at_start(own):
    attach(own, own.url)
    (own.folder / "picky.py").write_text(
        "from support.theirs import celery\ncelery.conf.accept_content = ['yaml']\n"
    )
    own.spec = "picky:celery"
    worker = own.worker(stock=True, wait=False)
    assert worker.popen.wait(PATIENCE) != 0 and "accept_content lacks 'json'" in worker.log


@pytest.mark.skipif(kombu.VERSION < (5, 7), reason="it restores messages only every 100 s")
def test_a_call_that_outlasts_the_visibility_timeout_runs_once(own):
    attach(own, own.url)
    options = {"visibility_timeout": 1, "unacked_restore_interval": 0.2, "unacked_restore_throttle": 1}
    settings = f"broker_transport_options={options}, task_time_limit=None, task_soft_time_limit=None"
    (own.folder / "hasty.py").write_text(
        f"from support.theirs import celery\ncelery.conf.update({settings})\n"
    )
    own.spec = "hasty:celery"
    workers = own.add_workers(2, "-P", "threads", "-c", "2", "-l", "info", stock=True)
    run = own.start(call("write", tag="w", gate="go"), "Done.")
    until(lambda: any("] ignored" in worker.log for worker in workers))
    own.open("go")
    assert (own.finish(run).results, own.ledger) == (["w"], ["start w", "end w"])
    assert {own.redis.client.ttl(key) for key in own.redis.client.keys("celeriac:*")} == {-1}


def test_a_message_that_a_worker_without_celeriac_drops_is_sent_again(own):
    attach(own, own.url)
    plain = own.spawn("celery", "-b", own.url, "worker", "-P", "solo", "-Q", "work", "--without-mingle")
    run = own.start("Done.")
    plain.wait_for(lambda: "unregistered task" in plain.log, "the message to be dropped")
    plain.kill()
    own.worker("-P", "threads", stock=True)
    assert run.result(PATIENCE) == "Done."


@pytest.mark.parametrize(
    ("celery", "flags"), [("desk.celery.app", ("-P", "threads")), ("None", ())], ids=["attached", "ours"]
)
def test_djangos_connections_are_closed_around_each_call(own, celery, flags):
    (own.folder / "orm.py").write_text(f"""
import desk
from django.db import connection
from celeriac import Celeriac
app = Celeriac("shop", celery={celery})
@app.tool(key="n")
def query(n: int) -> bool:
    was_closed = connection.connection is None
    connection.cursor().execute("select 1")
    return was_closed
app.agent("clerk", tools=[query])
""")
    own.spec = "orm:app"
    own.env |= {
        "PYTHONPATH": str(ROOT / "examples" / "support_desk"),
        "DESK_BROKER": own.url,
        "DJANGO_SETTINGS_MODULE": "desk.settings",
    }
    worker = own.worker("-c", "1", *flags)
    prompt = own.script(batch(*[call("query", n=1)] * 3), lambda t: str(t.outputs))
    assert own.cli("run", "clerk", prompt) == "[True, True, True]\n" and "Traceback" not in worker.log


def test_a_worker_that_serves_none_of_our_queues_does_not_notice_us(own):
    broker = RedisServer(own.folder / "broker")
    own.callback(broker.kill)
    celery = attach(own, broker.url)
    own.redis.kill()
    unconcerned, concerned = (
        own.worker("-P", "threads", "-Q", queue, "-l", "info", stock=True, wait=False)
        for queue in ("emails", "work")
    )
    for worker, queue in ((unconcerned, "emails"), (concerned, "work")):
        celery.tasks["retried"].apply_async(kwargs={"step": 2}, queue=queue)
        worker.wait_for(lambda worker=worker: "succeeded" in worker.log, "the task")
    concerned.kill()
    own.redis.start()
    celery.tasks["retried"].apply_async(kwargs={"step": 2}, queue="emails")
    until(lambda: unconcerned.log.count("succeeded") == 2)
    assert len(own.redis.client.client_list()) == 1 and "Redis at" not in unconcerned.log


def test_a_task_that_names_a_model_and_takes_more_keywords_is_a_tool_as_it_is(own):
    (own.folder / "host.py").write_text("""
import desk, django
django.setup()
from desk.celery import app as celery
from desk.models import Order
from celeriac import Celeriac
class Loading(celery.Task):
    def __call__(self, **kwargs):
        return super().__call__(order=Order(pk=kwargs.pop("order")), **kwargs)
@celery.task(base=Loading)
def key_of(order: Order, **kwargs):
    return order.pk
app = Celeriac("shop", celery=celery)
app.agent("clerk", tools=[key_of])
""")
    own.spec = "host:app"
    own.env |= {"PYTHONPATH": str(ROOT / "examples" / "support_desk"), "DESK_BROKER": own.url}
    own.env |= {"DJANGO_SETTINGS_MODULE": "desk.settings"}
    own.worker("-c", "1")
    prompt = own.script(
        batch(call("key_of", order=7), call("key_of", order=7, x=1)), lambda t: str(t.outputs)
    )
    assert own.cli("run", "clerk", prompt).startswith("[7, ") and "x" in own.claude.requests[-1].outputs[1]
