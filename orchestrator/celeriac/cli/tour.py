"""`celeriac demo`."""

import contextlib
import os
import tempfile

import click

from celeriac.cli import display
from celeriac.cli.live import follow
from celeriac.cli.processes import children
from celeriac.cli.target import Target
from celeriac.demo import reminders, script
from celeriac.errors import ConfigError
from celeriac.testing.server import ScriptedClaude
from celeriac.testing.waiting import wait_until
from celeriac.views import conversation
from celeriac.views.format import printable
from celeriac_workers.loops import engine_loop

_WORKERS = ("worker-1", "worker-2")


def tour() -> int:
    target = Target(f"{reminders.__name__}:app")
    with target.opened(create=True) as app, contextlib.ExitStack() as stack:
        if any("set_reminder" in tools for tools in _tools_served()):
            click.echo("Using the workers that already serve the demo, and their model.")
        else:
            _start_workers(target, stack)
        click.echo(f"\n> {script.PROMPT}\n")
        run = reminders.assistant.start(script.PROMPT)
        if code := follow(target, run, as_json=False, alone=True):
            return code
        display.print_work(engine_loop.wait(conversation.load(app.store, run.id)))
        stored = reminders.stored_reminders(run.id)
        click.echo("\nStored reminders:" if stored else "\nThe model stored no reminder.")
        for when, content in stored:
            click.echo(f"  {when}  {printable(content)}")
    return 0


def _tools_served() -> list[list[str]]:
    return [worker.tools for worker in engine_loop.wait(reminders.app.store.fleet.workers())]


def _start_workers(target: Target, stack: contextlib.ExitStack) -> None:
    env = {"CELERIAC_URL": reminders.app.binding.locate().url, "CELERIAC_APP": str(target.spec)}
    if os.environ.get("ANTHROPIC_API_KEY"):
        click.echo("Using Claude, since ANTHROPIC_API_KEY is set.")
    else:
        click.echo("Using a scripted model, since ANTHROPIC_API_KEY is not set. All else is real.")
        env |= stack.enter_context(ScriptedClaude(script.SCRIPT)).env
    click.echo("Starting two workers with one tool slot each...")
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    started = stack.enter_context(children())
    processes = [
        started.start("worker", "-c", "1", "-n", f"{name}@%h", env=env, output=log.fileno())
        for name in _WORKERS
    ]

    def ready() -> bool:
        if any(process.poll() is not None for process in processes):
            log.seek(0)
            raise ConfigError(f"A worker did not start:\n{log.read().decode(errors='replace')}")
        return sum("set_reminder" in tools for tools in _tools_served()) >= len(_WORKERS)

    wait_until(ready, "the workers to start", timeout=120)
