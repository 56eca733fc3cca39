"""Celeriac attached to a Celery app whose task is the tool, with Django's signals, on `celeriac worker`."""

import contextlib
import os

from celery import Celery

from benchmarks import servers
from celeriac import Celeriac

os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.systems.django_settings"
celery = Celery("host")
celery.conf.update(task_acks_late=True, broker_pool_limit=256)
app = Celeriac(celery=celery)


@celery.task(name="echo")
def echo(value: int) -> int:
    return value


agent = app.agent("echoer", tools=[echo])


@contextlib.contextmanager
def serve(folder, *flags, rabbitmq=False):
    with contextlib.ExitStack() as stack:
        os.environ["CELERIAC_URL"] = stack.enter_context(servers.redis(folder, "always"))
        (theirs := folder / "broker").mkdir()
        # Their broker is as stock Celery's in this benchmark.
        broker = servers.rabbitmq(theirs) if rabbitmq else servers.redis(theirs, "everysec")
        os.environ["CELERY_BROKER_URL"] = stack.enter_context(broker)
        quiet = ("--without-gossip", "--without-mingle", "--without-heartbeat")
        stack.enter_context(
            servers.python(folder, "celeriac", "worker", "-A", f"{__name__}:app", *quiet, *flags)
        )
        yield lambda prompts: [run.result() for run in [agent.start(prompt) for prompt in prompts]]


def serve_on_threads(folder):
    return serve(folder, "-P", "threads", "-c", 200)


def serve_on_rabbitmq(folder):
    return serve(folder, rabbitmq=True)


def serve_on_rabbitmq_and_threads(folder):
    return serve(folder, "-P", "threads", "-c", 200, rabbitmq=True)
