"""Commands that serve: worker, flower, dev."""

import contextlib
import gc

import click

from celeriac.cli.processes import children, end_with_parent
from celeriac.cli.target import Target, targeted

_PASS_ON = {"ignore_unknown_options": True}


@click.command(context_settings=_PASS_ON)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@targeted
def worker(target: Target, flags: tuple[str, ...]) -> None:
    """Serve turns and tools.

    FLAGS are those of `celery worker`, such as -c, -Q, -P and -l. Without -P, -c counts tool slots
    (100 by default), and turns have their own. Without -Q, it serves `turns`, `tools`, and every
    queue that a tool names.
    """
    from celery import maybe_patch_concurrency

    maybe_patch_concurrency(["worker", *flags])  # gevent must patch before the app is imported.
    gc.disable()  # Imports make much and drop little. `run_worker` turns it on again.
    from celeriac.local.redis import given_or_private
    from celeriac_workers.celery.pool.command import run_worker

    end_with_parent()
    app = target.required()
    app.binding.locate()
    # A private Redis that it has joined must not end under it.
    with given_or_private(app.given_url()):
        run_worker(app.binding, flags)


@click.command(context_settings=_PASS_ON)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@targeted
def flower(target: Target, flags: tuple[str, ...]) -> None:
    """Start Flower, with a tab for runs.

    FLAGS are Flower's, such as --port=5555 and --basic-auth=user:password.
    """
    from celeriac.web.server import serve

    end_with_parent()
    serve(target.app, flags)


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=5555, show_default=True, help="Flower's port.")
@targeted
def dev(target: Target, port: int) -> None:
    """Run Redis, Flower and a worker that reloads when code changes."""
    import watchfiles

    from celeriac.local.redis import given_or_private

    redis = given_or_private(target.required().given_url())
    with redis as url, children() as started, contextlib.suppress(KeyboardInterrupt):
        env = {"CELERIAC_URL": url, "CELERIAC_APP": str(target.spec)}
        started.start("flower", f"--port={port}", env=env)
        serving = started.start("worker", env=env)
        click.echo(f"Start a run from this folder: {target.command('run', 'AGENT', 'your prompt')}")
        for _ in watchfiles.watch(".", watch_filter=watchfiles.PythonFilter(), debounce=300):
            click.echo("Code changed. The old worker ends its calls while a new one starts.")
            serving.terminate()
            serving = started.start("worker", env=env)


COMMANDS = [worker, flower, dev]
