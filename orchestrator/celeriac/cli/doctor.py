"""`celeriac doctor`."""

import json
import sys

import click

from celeriac.cli.target import Target, as_json, targeted


@click.command()
@as_json
@targeted
def doctor(target: Target, as_json: bool) -> None:
    """Check Redis, the workers and the key. Exits with 1 if something is wrong."""
    from celeriac.cli.checkup import examine
    from celeriac.views.format import printable
    from celeriac_workers.loops import engine_loop

    with target.opened() as app:
        findings = engine_loop.wait(examine(app))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings]))
    for level, text in [] if as_json else findings:
        color = {"ok": "green", "warning": "yellow", "problem": "red"}[level]
        click.echo(f"{click.style(f'{level:8}', fg=color)}{printable(text)}")
    sys.exit(int(any(finding.level == "problem" for finding in findings)))
