"""`celeriac map`: one agent over the rows of a file."""

import hashlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from celeriac.cli.running import decode, find_agent, served
from celeriac.cli.target import Target, targeted, whose

if TYPE_CHECKING:
    from celeriac.agent import Agent
    from celeriac.maps.tables import Table
    from celeriac.maps.template import Template
    from celeriac.runs.run import Run


@click.command("map")
@click.argument("agent")
@click.argument("source", metavar="FILE", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-p", "--prompt", help="With {column} for each row's value. A folder's files are attached to it."
)
@click.option("-f", "--prompt-file", type=click.File("rb"), help="Read the prompt from this file.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A .csv or .jsonl file."
)
@click.option("--id", "run_id", help="The map's id. By default it follows from the agent and the prompts.")
@click.option("-c", "--concurrency", type=click.IntRange(1), help="Items at a time.")
@click.option("--economy/--no-economy", default=None, help="Half the price, and up to a day for each turn.")
@click.option("--usd", type=click.FloatRange(0, min_open=True), help="A budget for the whole.")
@click.option("--priority", type=int)
@whose
@targeted
def map_(
    target: Target,
    agent: str,
    source: Path,
    prompt: str | None,
    prompt_file: Any,
    output: Path | None,
    run_id: str | None,
    usd: float | None,
    **options: Any,
) -> None:
    """Run an agent on each row of a CSV or JSON Lines file, or on each file of a folder.

    Writes the rows with their answers. Ctrl-C leaves the map running, and the same command rejoins it.
    Exits as `run` does.
    """
    from celeriac.cli import live
    from celeriac.maps import tables
    from celeriac.maps.template import Template
    from celeriac.store.budgets import Budget
    from celeriac_workers.loops import engine_loop

    if prompt and prompt_file:
        raise click.UsageError("Give --prompt or --prompt-file, not both.")
    found, template = (
        find_agent(target, agent),
        Template(decode(prompt_file) if prompt_file else prompt or ""),
    )
    if output:
        _check_output(source, output)
    table = tables.open_table(source, template.fields)
    if not template.check(table):
        raise click.ClickException(f"{source} has no rows.")
    run_id = run_id or _default_id(found, template, table, options)
    with served(target, create=True) as (app, alone):
        is_new = run_id not in engine_loop.wait(app.store.listing.ids_from(run_id, 1))
        run = found.map(template.prompts(table), id=run_id, budget=Budget(usd=usd), **options)
        if not is_new:
            _rejoin(run, usd)
        info = live.attend(target, run, False, alone, f"the same command, with --id {run_id}")
        if info and info.status.has_ended:
            found.map(template.prompts(table), id=run_id, **options)  # Refuses a file that has changed since.
            _write(output, table, found, run.answers())
        code = live.conclude(target, info)
        if info and info.status == "cancelled":
            click.echo(f"  Continue: {target.command('resume', run_id)}", err=True)
    sys.exit(code)


def _rejoin(run: "Run[Any]", usd: float | None) -> None:
    """A map that was there already keeps its settings, except for a new budget."""
    from celeriac.store.budgets import Budget

    info = run.info()
    click.echo("This map was started earlier, and keeps its concurrency, priority and economy.", err=True)
    if usd and usd != info.budget.get("usd") and not info.status.has_ended:
        run.resume(Budget(usd=usd))


def _check_output(source: Path, output: Path) -> None:
    from celeriac.maps.tables import JSON_LINES

    if output.suffix.lower() not in (".csv", *JSON_LINES[:2]):
        raise click.UsageError("Give --output a name that ends in .csv or .jsonl.")
    if output.resolve().is_relative_to(source.resolve()):
        raise click.UsageError(f"The output would change {source}. Put it elsewhere.")
    if not os.access(output.parent, os.W_OK):
        raise click.UsageError(f"{output} cannot be written. Make its folder, or choose another.")


def _default_id(agent: "Agent[Any]", template: "Template", table: "Table", options: dict[str, Any]) -> str:
    """So that the same work is paid for once, and other work never gets these answers."""
    from celeriac import prompting
    from celeriac_workers.text import dump

    digest = hashlib.sha256(dump([agent.definition.fingerprint(), options["tenant"], options["labels"]]))
    for prompt in template.prompts(table):
        digest.update(dump(prompting.to_blocks(prompt)))
    return f"map-{digest.hexdigest()[:16]}"


def _write(output: Path | None, table: "Table", agent: "Agent[Any]", answers: Any) -> None:
    from celeriac.maps import report, tables
    from celeriac.views.format import Printable

    kind = agent.definition.setup.output
    as_csv = output.suffix.lower() == ".csv" if output else not isinstance(table, tables.JsonLines)
    if not output:
        stdout = click.open_file("-", "w", encoding="utf-8")
        shown: Any = Printable(stdout) if stdout.isatty() else stdout
        return report.write(shown, as_csv, table, kind.fields if kind else [], answers)
    partial = output.with_name(f".{output.name}.partial")
    # Excel reads UTF-8 only after a BOM.
    with partial.open("w", encoding="utf-8-sig" if as_csv else "utf-8", newline="") as file:
        report.write(file, as_csv, table, kind.fields if kind else [], answers)
    partial.replace(output)
    click.echo(f"Wrote {output}", err=True)
