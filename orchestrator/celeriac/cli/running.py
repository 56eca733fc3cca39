"""Commands that follow a run: demo, run, watch."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import click

from celeriac.cli.target import Target, as_json, find_run, targeted, whose
from celeriac.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from celeriac.agent import Agent
    from celeriac.app import Celeriac
    from celeriac.runs.run import Run

from_file = click.option("-f", "--file", type=click.File("rb"), help="Read the text from this file.")


def read_text(given: str | None, file: IO[bytes] | None) -> str:
    """From the argument, the file or stdin."""
    if given not in (None, "-") and file:
        raise click.UsageError("Give the text or --file, not both.")
    if given is not None and given != "-":
        return given
    if given is None and not file and sys.stdin.isatty():
        raise click.UsageError("Give the text as an argument, with --file, or on stdin.")
    return decode(file or sys.stdin.buffer).replace("\r\n", "\n")


def decode(file: IO[bytes]) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := file.read().decode("utf-8-sig")):  # UTF-16 can pass for UTF-8 with NULs.
            return text
    raise InvalidInput(f"{file.name} is not UTF-8 text. Save it as UTF-8.")


def find_agent(target: Target, name: str) -> "Agent[Any]":
    agents = target.required().registry.agents
    if name not in agents:
        raise click.UsageError(f"There is no agent {name!r}. The app has: {', '.join(agents) or 'none'}.")
    return agents[name]


@contextlib.contextmanager
def served(target: Target, create: bool) -> Iterator[tuple["Celeriac", bool]]:
    """The app, and whether this process is its only worker: on a private Redis that has no other."""
    from celeriac_workers.celery.pool.embedded import embedded_worker
    from celeriac_workers.loops import engine_loop

    private = target.is_private
    with target.opened(create) as app:
        alone = bool(private and target.spec) and not engine_loop.wait(app.store.fleet.workers())
        with embedded_worker(app.binding, grace=None) if alone else contextlib.nullcontext():
            yield app, alone


@click.command()
@click.argument("agent")
@click.argument("prompt", required=False)
@from_file
@click.option("--id", "run_id", help="The run's id. The same id twice starts one run.")
@click.option("--context", help="A JSON object for tools, which Claude does not see.")
@whose
@click.option("-d", "--detach", is_flag=True, help="Print the run's id and leave.")
@as_json
@targeted
def run(
    target: Target,
    agent: str,
    prompt: str | None,
    file: IO[bytes] | None,
    run_id: str | None,
    context: str | None,
    detach: bool,
    as_json: bool,
    **owner: Any,
) -> None:
    """Start a run and follow it.

    Exits with 0 when it is done, 1 when failed, 3 when paused and 4 when cancelled.
    """
    found = find_agent(target, agent)
    try:
        data = json.loads(context) if context else None
    except ValueError as error:
        raise click.UsageError(f"--context is not JSON ({error}). Write it as '{{\"user\": 7}}'.") from None
    text = read_text(prompt, file)

    def start() -> "Run[Any]":
        with contextlib.suppress(NotFound):
            if run_id and target.app.run(run_id):
                click.echo(
                    "That id is taken, so the prompt is not used. `celeriac send` continues a run.", err=True
                )
        return found.start(text, id=run_id, context=data, **owner)

    if detach:
        with target.opened(create=True):
            started = start()
        return click.echo(json.dumps({"id": started.id}) if as_json else started.id)
    from celeriac.cli.live import follow

    with served(target, create=True) as (_, alone):
        code = follow(target, start(), as_json, alone)
    sys.exit(code)


@click.command()
@click.argument("run_id", metavar="RUN")
@as_json
@targeted
def watch(target: Target, run_id: str, as_json: bool) -> None:
    """Follow a run from its start. Exits as `run` does."""
    from celeriac.cli.live import follow

    with served(target, create=False) as (app, alone):
        code = follow(target, find_run(app, run_id), as_json, alone)
    sys.exit(code)


@click.command()
def demo() -> None:
    """Set two reminders with one batch, on two workers."""
    from celeriac.cli.tour import tour

    sys.exit(tour())


COMMANDS = [demo, run, watch]
