"""On the user's own Celery app, workers and broker."""

import os
import shutil

import pytest

from celeriac.testing import Reply, batch, call
from support import theirs
from support.fleet import PATIENCE
from support.servers import Process, free_port, listening


@pytest.fixture
def rabbitmq(own):
    # Debian's wrapper on PATH switches to the system's own user and folders.
    server = shutil.which("rabbitmq-server", path=f"/usr/lib/rabbitmq/bin:{os.environ['PATH']}")
    if not server:
        pytest.skip("rabbitmq-server is not installed")
    folder, port, epmd = own.folder, free_port(), free_port()
    (folder / "plugins").write_text("[].")
    env = {
        "HOME": folder,
        "ERL_EPMD_PORT": epmd,
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODENAME": "test@localhost",
    }
    env |= {
        "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODE_PORT": port,
        "RABBITMQ_DIST_PORT": free_port(),
    }
    env |= {
        "RABBITMQ_MNESIA_BASE": folder,
        "RABBITMQ_LOG_BASE": folder,
        "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
    }
    env |= {"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}"}
    env = os.environ | {name: str(value) for name, value in env.items()}
    mapper = Process(["epmd"], folder / "epmd.log", env)
    own.callback(mapper.kill)
    mapper.wait_for(lambda: listening(epmd), "epmd")
    broker = Process([server], folder / "rabbitmq.log", env)
    own.callback(broker.kill)
    broker.wait_for(lambda: listening(port), "RabbitMQ", 120)
    return f"amqp://guest:guest@127.0.0.1:{port}//"


def attach(fleet, broker, backend=None):
    celery, fleet.app, fleet.shop.clerk = theirs.make(broker, backend, fleet.url)
    fleet.callback(fleet.app.service.disconnect)
    fleet.spec = "support.theirs:celery"
    fleet.env |= {"BROKER": broker} | ({"BACKEND": backend} if backend else {})
    return celery


def use_every_kind_of_task(fleet):
    calls = [
        call("shared", n=1),
        call("routed"),
        call("autoretried", succeed_on=2),
        call("autoretried", succeed_on=9),
    ]
    long_turn = Reply(batch(*calls, call("retried"), call("limited"), call("nap")), seconds=2.5)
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


def test_on_rabbitmq_a_run_also_survives_a_lost_message_and_a_kill(own, rabbitmq):
    celery = attach(own, rabbitmq)
    run = own.start(call("write", tag="w", seconds=0.8), "Done.")
    with celery.connection() as connection:
        assert connection.default_channel.queue_purge("work") == 1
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
