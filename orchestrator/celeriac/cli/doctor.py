"""`celeriac doctor`."""

import json
import sys

import click

from celeriac.cli.target import Target, as_json, targeted


@click.command()
@click.option("--deep", is_flag=True, help="Also check every count, index and timer against the stored runs.")
@click.option("--mend", is_flag=True, help="As --deep, and repair what differs.")
@as_json
@targeted
def doctor(target: Target, deep: bool, mend: bool, as_json: bool) -> None:
    """Check Redis, the workers and the key. Exits with 1 if something is wrong."""
    from celeriac.cli.checkup import audit, examine
    from celeriac.views.format import printable
    from celeriac_workers.loops import engine_loop

    with target.opened() as app:
        findings = engine_loop.wait(examine(app))
        if deep or mend:
            findings += [found for found in engine_loop.wait(audit(app, mend)) if found not in findings]
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings]))
    for level, text in [] if as_json else findings:
        color = {"ok": "green", "warning": "yellow", "problem": "red"}[level]
        click.echo(f"{click.style(f'{level:8}', fg=color)}{printable(text)}")
    sys.exit(int(any(finding.level == "problem" for finding in findings)))
