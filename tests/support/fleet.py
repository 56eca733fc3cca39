"""Redis, the scripted model and worker processes, with the shop app as their client."""

import contextlib
import itertools
import subprocess
import sys
import threading

from celeriac import Celeriac
from celeriac.runs.reasons import why_waiting
from celeriac.testing import ScriptedClaude
from celeriac.testing.script import pick
from celeriac.testing.waiting import wait_until
from celeriac_workers.loops import engine_loop
from support import shop
from support.servers import DURABLE, Process, RedisServer, clean_env

PATIENCE = 60
POOLS = {"ours": (), "prefork": ("-P", "prefork", "-c", "4"), "threads": ("-P", "threads", "-c", "4")}
_serial = itertools.count()


def unique(stem="t"):
    return f"{stem}{next(_serial)}x"


def outputs(transcript):
    """A last reply that hands the batch's outputs to the test, through `result()`."""
    return repr(transcript.outputs)


def differences(name, url, mend=False):
    app = Celeriac(name, url)
    try:
        return engine_loop.wait(app.store.audit.run(mend)).left
    finally:
        app.binding.disconnect()


class Fleet(contextlib.ExitStack):
    def __init__(self, folder, redis_settings=DURABLE, redis=None, url=None, **claude_options):
        super().__init__()
        self.folder, self.scripts, self.workers, self.audited = folder, {}, [], True
        self.redis = redis or RedisServer(folder / "redis", *redis_settings)
        self.callback(self.redis.kill)
        self.url = url or self.redis.url
        self.claude = self.enter_context(ScriptedClaude(self._reply, keep=5000, **claude_options))
        self.shop = shop.make(url=self.url)
        self.app = self.shop.app
        self.callback(self.app.binding.disconnect)
        self.spec = "support.shop:app"
        self.env = clean_env(CELERIAC_URL=self.url, LEDGER=str(folder), **self.claude.env)
        (folder / "ledger").touch()

    def __exit__(self, kind, *rest):
        try:
            if kind is None and self.audited:
                self.audit()
        finally:
            super().__exit__(kind, *rest)

    def audit(self):
        """Of every app in this Redis, if that is still up."""
        if self.redis.process.alive:
            for key in self.redis.client.scan_iter("celeriac:{*}:ids", count=10_000):
                found = differences(key.decode().split(":")[1].strip("{}"), self.url)
                assert not found, "\n".join(found[:20])

    def _reply(self, transcript):
        return pick(self.scripts[transcript.prompt], transcript)

    def script(self, *replies):
        """Returns the prompt that leads to these replies, or to this one function for every turn."""
        prompt = unique("prompt ")
        self.scripts[prompt] = replies[0] if len(replies) == 1 and callable(replies[0]) else replies
        return prompt

    def start(self, *replies, agent="clerk", **options):
        prompt = self.script(*replies)
        run = getattr(self.shop, agent).start(prompt, **options)
        run.prompt = prompt
        return run

    def requests(self, run):
        return [request for request in list(self.claude.requests) if request.prompt == run.prompt]

    def answer(self, reply, **options):
        """What Claude is sent in answer to this reply."""
        return self.finish(self.start(reply, "Done.", **options))

    def finish(self, run):
        run.result(PATIENCE)
        return self.requests(run)[-1]

    def spawn(self, *command, env=None, cwd=None, name=None, forked=False):
        merged = {key: value for key, value in (self.env | (env or {})).items() if value is not None}
        process = Process(
            command, self.folder / f"{name or unique('process')}.log", merged, cwd or self.folder, forked
        )
        self.callback(process.kill)
        return process

    def worker(self, *flags, stock=False, wait=True, env=None, runner=(), cwd=None):
        name = unique("w")
        command = (
            ["celery", "-A", self.spec, "worker", "--without-mingle"]
            if stock
            else ["celeriac", "worker", "-A", self.spec]
        )
        worker = self.spawn(
            *runner,
            sys.executable,
            "-m",
            *command,
            "-n",
            f"{name}@test",
            "-l",
            "warning",
            *flags,
            env=env,
            cwd=cwd,
            name=name,
            # gevent must patch before the imports, and another release has other code to import.
            forked=not (runner or "gevent" in flags or "PYTHONPATH" in (env or {})),
        )
        worker.name, worker.flags = f"{name}@test", flags
        self.workers.append(worker)
        return self.ready(worker) if wait else worker

    def ready(self, worker, app=None):
        store = (app or self.app).store
        worker.wait_for(
            lambda: worker.name in [w.worker for w in engine_loop.wait(store.fleet.workers())], "a worker"
        )
        return worker

    def add_workers(self, count, *flags, **options):
        return [
            self.ready(worker)
            for worker in [self.worker(*flags, wait=False, **options) for _ in range(count)]
        ]

    def serve(self, module):
        """Use this module's app instead of the shop."""
        self.shop, self.spec = module.make(url=self.url), f"{module.__name__}:app"
        self.app = self.shop.app
        self.callback(self.app.binding.disconnect)
        return self

    def keep_history(self, url):
        """Here, and in workers that start from now on. Runs leave Redis as soon as they may."""
        self.shop = shop.make(url=self.url, history=url, history_after=0)
        self.app, self.env = self.shop.app, self.env | {"CELERIAC_HISTORY": url}
        self.callback(self.app.binding.disconnect)
        self.callback(self.app.registry.history.database.get().engine.dispose)
        return self

    def in_redis(self, run):
        return self.redis.client.exists(f"celeriac:{{{self.app.name}}}:run:{run.id}")

    def mutate(self, safeguard):
        """Workers that start from now on lack it. See `mutant.py`."""
        self.env |= {"MUTANT": safeguard, "MUTATED": self.spec.partition(":")[0]}
        self.spec, self.audited = "support.mutant:app", False

    def restart_everything(self):
        for worker in self.workers:
            worker.kill()
        self.redis.kill()
        self.redis.start()
        return self.worker()

    def cli(self, *arguments, input=None, code=0):
        command = [sys.executable, "-m", "celeriac", *map(str, arguments)]
        env = self.env | {"CELERIAC_APP": self.spec}
        done = subprocess.run(
            command, env=env, cwd=self.folder, input=input or b"", capture_output=True, timeout=PATIENCE
        )
        assert done.returncode == code, done.stderr.decode()
        return done.stdout.decode() if code == 0 else done.stdout.decode() + done.stderr.decode()

    @property
    def ledger(self):
        return (self.folder / "ledger").read_text().splitlines()

    def noted(self, *entries):
        wait_until(lambda: set(entries) <= set(self.ledger), f"{entries} in the ledger", PATIENCE)

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def doc(self, run):
        return engine_loop.wait(self.app.store.runs.get(run.id))

    def why(self, run):
        return engine_loop.wait(why_waiting(self.app.store, self.doc(run)))


@contextlib.contextmanager
def task_events(app):
    """Yields the events that Flower would get, and the state that it would make of them."""
    seen, state = [], app.celery.events.State()
    with app.celery.connection() as connection:
        receiver = app.celery.events.Receiver(
            connection, handlers={"*": lambda e: (seen.append(e), state.event(e))}
        )
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        thread.start()
        try:
            until(lambda: seen)
            yield seen, state
        finally:
            receiver.should_stop = True
            thread.join()


def until(condition):
    return wait_until(condition, "a condition", PATIENCE)


def reaches(run, status):
    until(lambda: run.status == status)


def pending(run, count=1):
    return until(lambda: len(calls := run.pending()) == count and calls)
