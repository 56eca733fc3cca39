"""A step task that replaces itself with a chord. Threads, 200 slots, late acks, no task events."""

import contextlib
import functools
import json
import os
import threading

import anthropic
import redis
from celery import Celery, chord
from kombu.transport.redis import Channel
from kombu.utils.json import dumps

from benchmarks import servers, work

app = Celery("stock")
app.conf.update(task_acks_late=True, broker_pool_limit=256, task_routes={"echo": {"queue": "tools"}})
client = functools.cache(anthropic.Anthropic)
store = functools.cache(lambda: redis.Redis.from_url(app.conf.result_backend))


gathered = threading.local()
put_one = Channel._put


def put(channel, queue, message, **options):
    if (messages := getattr(gathered, "messages", None)) is None:
        return put_one(channel, queue, message, **options)
    messages.append(dumps(message))


Channel._put = put


@contextlib.contextmanager
def in_one_batch():
    """On Redis, a group's messages go out in one command."""
    gathered.messages = []
    try:
        yield
    finally:
        messages, gathered.messages = gathered.messages, None
        if messages:
            store().lpush("tools", *messages)


@app.task(name="echo")
def echo(value):
    return value


@app.task(name="step", bind=True)
def step(self, outputs, prompt=None):
    # In Redis and not in the arguments, since every member's message carries a copy of the chord's body.
    key = f"conversation:{self.request.id}"
    messages, content = (work.opening(prompt), None) if prompt else json.loads(store().get(key))
    messages += work.answered(content, outputs) if content else []
    content = work.ask(client(), messages)
    if values := work.values(content):
        store().set(key, json.dumps([messages, content]))
        with in_one_batch():
            return self.replace(chord([echo.s(value) for value in values], step.s()))
    return content[-1]["text"]


@contextlib.contextmanager
def serve(folder, broker=None):
    with servers.redis(folder, "everysec") as url:
        os.environ.update(CELERY_BROKER_URL=broker or url, CELERY_RESULT_BACKEND=url)
        flags = ("-P", "threads", "-c", 200, "--without-gossip", "--without-mingle", "--without-heartbeat")
        with contextlib.ExitStack() as stack:
            for queues in ("celery", "tools") if servers.APART else ["celery,tools"]:
                stack.enter_context(
                    servers.python(
                        folder, "celery", "-A", __name__, "worker", "-Q", queues, "-n", queues[:6], *flags
                    )
                )
            yield lambda prompts: [job.get(interval=0.005) for job in [step.delay(None, p) for p in prompts]]


@contextlib.contextmanager
def serve_on_rabbitmq(folder):
    with servers.rabbitmq(folder) as broker, serve(folder, broker) as run_all:
        yield run_all
