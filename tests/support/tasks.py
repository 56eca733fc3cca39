"""Tasks that use all that Celery offers them, and note what they see."""

import os
from types import SimpleNamespace

from celery import Celery, Task, signals
from celery.exceptions import Ignore, Reject

from celeriac import Celeriac
from support.shop import note

WAYS = "plain fails hooks_raise retries quiet_retry autoretry exhausted ignores rejects".split()


def sees(task, kwargs, what):
    note(f"{kwargs['tag']} {task.request.retries} {what}")


class Noting(Task):
    def __call__(self, *args, **kwargs):
        sees(self, kwargs, "__call__")
        return super().__call__(*args, **kwargs)

    def before_start(self, task_id, args, kwargs):
        sees(self, kwargs, f"before_start {args}")

    def on_success(self, value, task_id, args, kwargs):
        sees(self, kwargs, f"on_success {value}")
        if kwargs["way"] == "hooks_raise":
            raise ConnectionError("metrics are down")

    def on_retry(self, error, task_id, args, kwargs, info):
        sees(self, kwargs, f"on_retry {error!r}")

    def on_failure(self, error, task_id, args, kwargs, info):
        sees(self, kwargs, f"on_failure {error!r}")

    def after_return(self, status, value, task_id, args, kwargs, info):
        sees(self, kwargs, f"after_return {status} {value!r}")


def make(url=None):
    celery = Celery("theirs", broker=(url := url or os.environ.get("CELERIAC_URL")), set_as_current=False)

    @celery.task(
        name="act",
        shared=False,
        bind=True,
        base=Noting,
        autoretry_for=(OSError,),
        default_retry_delay=0.3,
        max_retries=1,
    )
    def act(self, way: str, tag: str):
        request = self.request
        sees(self, {"tag": tag}, f"runs {request.task} {request.is_eager} {request.called_directly}")
        first = not request.retries
        if way == "fails":
            raise KeyError("no")
        if way == "exhausted" or (first and way == "autoretry"):
            raise OSError("away")
        if first and way in ("retries", "quiet_retry"):
            self.retry(throw=way == "retries")
            return "early"
        if way in ("ignores", "rejects"):
            raise Ignore() if way == "ignores" else Reject("no", requeue=False)
        if way == "replaces":
            return self.replace(act.s(way="plain", tag="replacement"))
        return way

    def postrun(kwargs, state, **_):
        sees(act, kwargs, f"postrun {state}")

    signals.task_postrun.connect(postrun, sender=act, weak=False)
    app = Celeriac("shop", url, celery=celery)
    return SimpleNamespace(app=app, act=act, clerk=app.agent("clerk", tools=[act]))


app = make().app
