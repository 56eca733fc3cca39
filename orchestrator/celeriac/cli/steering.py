"""Commands that change a run: send, approve, deny, complete, cancel, resume, fork."""

import contextlib
import json
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import click

from celeriac.cli.running import from_file, read_text
from celeriac.cli.target import Target, find_run, one_of, targeted
from celeriac.errors import InvalidInput

if TYPE_CHECKING:
    from celeriac.runs.run import Run

_run = click.argument("run_id", metavar="RUN")
_call = click.argument("call_id", metavar="[CALL]", required=False)
_by = click.option("--by", help="Who decides. Defaults to your user name.")


@contextlib.contextmanager
def _changing(target: Target, run_id: str) -> Iterator["Run[Any]"]:
    with target.opened() as app:
        run = find_run(app, run_id)
        yield run
        click.echo(f"Run {run.id} is {run.status}.")


def _pending_call(run: "Run[Any]", given: str | None) -> str:
    """The call may be left out when only one is pending."""
    calls = [call for call in run.pending() if call.id.startswith(given or "")]
    if not given and len(calls) != 1:
        listed = "".join(
            f"\n  {call.id}  {call.name} {json.dumps(call.arguments)[:200]}" for call in calls[:20]
        )
        raise InvalidInput(
            f"Run {run.id} has {len(calls)} pending calls." + f" Name one:{listed}" * bool(calls)
        )
    return one_of(given or "", [call.id for call in calls], "pending calls")


@click.command()
@_run
@click.argument("text", required=False)
@from_file
@click.option(
    "--interrupt", is_flag=True, help="Stop the reply and the waiting calls, so that Claude reads it now."
)
@targeted
def send(target: Target, run_id: str, text: str | None, file: IO[bytes] | None, interrupt: bool) -> None:
    """Send a message. A run that has ended goes on."""
    with _changing(target, run_id) as run:
        run.send(read_text(text, file), interrupt=interrupt)


@click.command()
@_run
@_call
@_by
@targeted
def approve(target: Target, run_id: str, call_id: str | None, by: str | None) -> None:
    """Let a call run that needs approval, or whose outcome is unknown."""
    with _changing(target, run_id) as run:
        run.approve(_pending_call(run, call_id), by=by)


@click.command()
@_run
@_call
@click.option("--reason", help="Claude sees it.")
@_by
@targeted
def deny(target: Target, run_id: str, call_id: str | None, reason: str | None, by: str | None) -> None:
    """Refuse a call that waits for a person."""
    with _changing(target, run_id) as run:
        run.deny(_pending_call(run, call_id), reason, by=by)


@click.command()
@_run
@click.argument("call_id", metavar="CALL")
@click.argument("value", required=False)
@from_file
@click.option("--json", "is_json", is_flag=True, help="The value is JSON, and not text.")
@_by
@targeted
def complete(
    target: Target,
    run_id: str,
    call_id: str,
    value: str | None,
    file: IO[bytes] | None,
    is_json: bool,
    by: str | None,
) -> None:
    """Supply the outcome of a call that is deferred, lost or asleep."""
    text = read_text(value, file)
    try:
        outcome = json.loads(text) if is_json else text
    except ValueError as error:
        raise click.UsageError(
            f"The value is not JSON ({error}). Leave out --json to send it as text."
        ) from None
    with _changing(target, run_id) as run:
        run.complete(_pending_call(run, call_id), outcome, by=by)


@click.command()
@_run
@_call
@_by
@targeted
def cancel(target: Target, run_id: str, call_id: str | None, by: str | None) -> None:
    """Cancel a run with its sub-agents, or one call."""
    from celeriac.store.approvals import local_user

    with _changing(target, run_id) as run:
        run.cancel(call_id, by=by or local_user())


@click.command()
@_run
@click.option("--usd", help="A new budget in dollars, for the whole run.")
@click.option("--tokens", help="A new budget in tokens, such as 80M.")
@click.option("--turns", help="A new budget in turns.")
@targeted
def resume(target: Target, run_id: str, **typed: str | None) -> None:
    """Continue a paused or failed run."""
    from celeriac.views.typed import budget_to_resume
    from celeriac_workers.loops import engine_loop

    with _changing(target, run_id) as run:
        run.resume(engine_loop.wait(budget_to_resume(target.app.store, run.id, typed)))


@click.command()
@_run
@click.option("--turn", type=int, help="Keep this many replies. Defaults to all.")
@click.option("--prompt", help="A message to go on with.")
@targeted
def fork(target: Target, run_id: str, turn: int | None, prompt: str | None) -> None:
    """Copy a run up to a turn, go on from there, and print the new id."""
    with target.opened() as app:
        click.echo(find_run(app, run_id).fork(turn, prompt=prompt).id)


COMMANDS = [send, approve, deny, complete, cancel, resume, fork]
