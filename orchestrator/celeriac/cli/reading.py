"""Commands that read and keep runs: runs, show, export, import, prune."""

import json
import time
from typing import IO, Any

import click

from celeriac.cli.running import decode
from celeriac.cli.target import Target, as_json, find_run, targeted
from celeriac.errors import NotFound


def _print_json(value: Any) -> None:
    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value)))


@click.command()
@click.option("--status", help="running, waiting, paused, done, failed or cancelled.")
@click.option("--agent")
@click.option("-n", "--limit", type=click.IntRange(1), default=30, show_default=True)
@click.option("--offset", type=click.IntRange(0), default=0)
@as_json
@targeted
def runs(
    target: Target, status: str | None, agent: str | None, limit: int, offset: int, as_json: bool
) -> None:
    """List runs: those that need a person, then the newest."""
    from celeriac.cli.display import print_table
    from celeriac.store.listing import Filter
    from celeriac.store.records import read_status
    from celeriac.views.format import cost, duration
    from celeriac_workers.loops import engine_loop

    with target.opened() as app:
        records, total = engine_loop.wait(
            app.store.listing.page(Filter(agent, read_status(status) if status else None), offset, limit)
        )
    if as_json:
        return _print_json([record.info() for record in records])
    now = time.time() * 1000
    print_table(
        ["Run", "Status", "Agent", "Age", "Turns", "Cost", "Prompt"],
        (
            [
                r.id,
                r.status + "*" * r.asks,
                r.agent,
                duration(now - r.created),
                r.turn,
                cost(r.usage),
                r.prompt,
            ]
            for r in records
        ),
    )
    click.echo(
        f"{len(records):,} of {total:,} runs" + "; * needs a person" * any(r.asks for r in records), err=True
    )


@click.command()
@click.argument("run_id", metavar="RUN")
@click.argument("call_id", metavar="[CALL]", required=False)
@click.option("--turn", type=int, help="Show the turns up to this one, instead of the last 20.")
@as_json
@targeted
def show(target: Target, run_id: str, call_id: str | None, turn: int | None, as_json: bool) -> None:
    """Show a run's conversation, calls and timeline, or the whole of one call."""
    from celeriac.cli import display
    from celeriac.views import conversation
    from celeriac.views.format import printable
    from celeriac_workers.loops import engine_loop

    with target.opened() as app:
        run = find_run(app, run_id)
        if call_id:
            call = engine_loop.wait(app.store.calls.one_of_run(run.id, call_id))
            if call is None:
                raise NotFound(
                    f"Run {run.id} has no call {call_id!r}. `{target.command('show', run.id)}` lists them."
                )
            if as_json:
                return _print_json(call)
            display.say(f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}", "bold")
            output = (
                call.output if isinstance(call.output, str) else json.dumps(call.output, ensure_ascii=False)
            )
            click.echo(
                printable(call.traceback or call.error or output if call.state == "done" else call.state)
            )
        elif as_json:
            _print_json(
                {
                    "run": run.info(),
                    "messages": run.messages(),
                    "calls": run.calls(),
                    "pending": run.pending(),
                }
            )
        else:
            display.print_run(engine_loop.wait(conversation.load(app.store, run.id, turn)))


@click.command()
@click.argument("run_id", metavar="RUN")
@click.option(
    "-o", "--output", type=click.File("wb", lazy=True), default="-", help="A file, instead of stdout."
)
@targeted
def export(target: Target, run_id: str, output: IO[bytes]) -> None:
    """Write a run and its sub-agents as JSON Lines."""
    with target.opened() as app:
        exported = find_run(app, run_id).export()
    output.write(exported.encode())


@click.command("import")
@click.argument("file", type=click.File("rb"), default="-")
@targeted
def import_(target: Target, file: IO[bytes]) -> None:
    """Put an exported run back, and print its id."""
    with target.opened() as app:
        click.echo(app.import_run(decode(file)).id)


@click.command()
@click.option("--older-than", metavar="AGE", help="Since they ended, such as 30d or 12h.")
@click.option("--status", help="done, failed or cancelled.")
@targeted
def prune(target: Target, older_than: str | None, status: str | None) -> None:
    """Delete ended runs, with their sub-agents."""
    if not (older_than or status):
        raise click.UsageError("Say which runs to prune, with --older-than, --status or both.")
    with target.opened() as app:
        count = app.prune(older_than=older_than, status=status)
    click.echo(f"Pruned {count:,} run{'s' * (count != 1)}.")


COMMANDS = [runs, show, export, import_, prune]
