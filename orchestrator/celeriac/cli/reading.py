"""Commands that read and keep runs: runs, show, export, import, prune."""

import json
import time
from typing import IO, Any

import click

from celeriac.cli.running import decode
from celeriac.cli.target import Target, as_json, find_run, targeted, whose
from celeriac.errors import NotFound

_since = click.option("--since", help="A date such as 2030-01-31, or an age such as 7d.")


def _print_json(value: Any) -> None:
    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value)))


@click.command()
@click.option("--status", help="running, waiting, paused, done, failed or cancelled.")
@click.option("--agent")
@whose
@_since
@click.option("-n", "--limit", type=click.IntRange(1), default=30, show_default=True)
@click.option("--offset", type=click.IntRange(0), default=0)
@as_json
@targeted
def runs(target: Target, limit: int, offset: int, as_json: bool, **which: Any) -> None:
    """List runs: those that need a person, then the newest."""
    from celeriac.cli.display import print_table
    from celeriac.queries import read_filter
    from celeriac.views.format import cost, duration
    from celeriac_workers.loops import engine_loop

    with target.opened() as app:
        records, total = engine_loop.wait(app.store.listing.page(read_filter(**which), offset, limit))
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
@whose
@targeted
def prune(target: Target, **which: Any) -> None:
    """Delete ended runs, with their sub-agents."""
    if not any(which.values()):
        raise click.UsageError("Say which runs to prune, with --older-than, --status, --tenant or --label.")
    with target.opened() as app:
        count = app.prune(**which)
    click.echo(f"Pruned {count:,} run{'s' * (count != 1)}.")


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@whose
@click.option("-y", "--yes", is_flag=True, help="Do not ask before deleting by tenant or label.")
@targeted
def delete(target: Target, run_id: str | None, yes: bool, **which: Any) -> None:
    """Stop and remove a run, or all of a tenant or a label, with their sub-agents."""
    if bool(run_id) == any(which.values()):
        raise click.UsageError("Name a run, or else give --tenant or --label.")
    with target.opened() as app:
        if run_id:
            find_run(app, run_id).delete()
        elif not yes:
            click.confirm(
                f"Delete {app.count(**which):,} runs and sub-agents for good?", abort=True, err=True
            )
        count = 1 if run_id else app.delete(**which)
    click.echo(f"Deleted {count:,} run{'s' * (count != 1)}.")


@click.command()
@click.option("--tenant")
@click.option("--agent")
@_since
@as_json
@targeted
def usage(target: Target, as_json: bool, **which: Any) -> None:
    """Show tokens and dollars by day, tenant and agent. Days are UTC's."""
    from celeriac.cli.display import print_table
    from celeriac.views.format import cost, spent

    with target.opened() as app:
        report = app.usage(**which)
    if as_json:
        return _print_json(list(report))
    rows = ([row.day, row.tenant or "", row.agent, row.turns, f"{row.tokens:,}", cost(row)] for row in report)
    print_table(["Day", "Tenant", "Agent", "Turns", "Tokens", "Cost"], rows)
    click.echo(f"In all: {spent(report.total)}", err=True)


COMMANDS = [runs, show, export, import_, prune, delete, usage]
