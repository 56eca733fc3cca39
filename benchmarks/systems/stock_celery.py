"""A step task that replaces itself with a chord. Threads, 200 slots, late acks, no task events."""

import contextlib
import functools
import os

import anthropic
from celery import Celery, chord

from benchmarks import servers, work

app = Celery("stock")
app.conf.update(task_acks_late=True, broker_pool_limit=256)
client = functools.cache(anthropic.Anthropic)


@app.task(name="echo")
def echo(value):
    return value


@app.task(name="step", bind=True)
def step(self, outputs, messages, content):
    messages = messages + work.answered(content, outputs) if content else messages
    content = work.ask(client(), messages)
    if values := work.values(content):
        return self.replace(chord([echo.s(value) for value in values], step.s(messages, content)))
    return content[-1]["text"]


@contextlib.contextmanager
def serve(folder):
    with servers.redis(folder, "everysec") as url:
        os.environ.update(CELERY_BROKER_URL=url, CELERY_RESULT_BACKEND=url)
        flags = ("-P", "threads", "-c", 200, "--without-gossip", "--without-mingle", "--without-heartbeat")
        with servers.python(folder, "celery", "-A", __name__, "worker", *flags):
            yield lambda prompts: [
                job.get(interval=0.005) for job in [step.delay(None, work.opening(p), None) for p in prompts]
            ]
