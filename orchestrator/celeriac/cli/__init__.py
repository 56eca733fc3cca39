"""The `celeriac` command. Each command imports what it needs when it runs, so `--help` is quick."""

from typing import Any

import click

from celeriac.cli import doctor, mapping, reading, running, serving, steering
from celeriac.errors import CeleriacError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except CeleriacError as error:
            from celeriac.views.format import printable

            raise click.ClickException(printable(str(error))) from error


@click.group(
    cls=_Commands,
    commands=[
        *serving.COMMANDS,
        *running.COMMANDS,
        mapping.map_,
        *reading.COMMANDS,
        *steering.COMMANDS,
        doctor.doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("-A", "--app", hidden=True)  # Where Celery users are used to putting it.
@click.version_option(package_name="celeriac")
def main(app: str | None) -> None:
    """Durable Claude agents on Celery. Start with `celeriac demo`."""
