"""A round as Celery sees it: `chord(group(calls), next turn)`.

Redis decides when each part is due, and this turns those decisions into Celery's canvas. Members
leave in windows, so one round may be published as several slices of the same chord.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from celery import Signature, chord, group

from celeriac_workers.engine.jobs import Due, is_body

NO_TIME_LIMIT = 30 * 24 * 3600
"""Celery has no way to lift a global limit for one message, so turns ask for a month."""
_GRACE = 0.1  # Our own timer should fire first; Celery's limit then stops the code.
_TO_UNWIND = 0.5  # Between the exception of the soft limit and the kill of the hard one.


def turn_task(app_name: str) -> str:
    return f"celeriac.{app_name}.turn"


def call_task(app_name: str) -> str:
    return f"celeriac.{app_name}.call"


def due_signatures(app: Any, app_name: str, nudges: Iterable[Due]) -> Iterator[Any]:
    """Every task that these nudges send now, with the options that make it part of its chord."""
    for (round_id, body), due in itertools.groupby(
        nudges, lambda n: (n.job.rpartition("-")[0], is_body(n.job))
    ):
        if body:
            yield from (_signature(app, turn_task(app_name), nudge) for nudge in due)
        else:
            calls = group([_signature(app, call_task(app_name), nudge) for nudge in due], app=app)
            next_turn = Signature(
                turn_task(app_name), options={"task_id": f"{round_id}-body"}, immutable=True, app=app
            )
            yield from RoundChord(calls, next_turn, app=app).members(round_id)


class RoundChord(chord):
    """Stock `chord()` counts in `app.backend`, which is the user's, and publishes one by one."""

    def members(self, round_id: str) -> Iterator[Any]:
        body = dict(self.body)
        for member in self.tasks:
            index = int(member["kwargs"]["job"].rpartition("-")[2])
            member["options"].update(chord=body, group_id=round_id, group_index=index)
            yield member


def _signature(app: Any, task: str, nudge: Due) -> Any:
    turn = is_body(nudge.job)
    options: dict[str, Any] = {
        "task_id": nudge.task_id,
        "queue": nudge.queue,
        "shadow": f"{nudge.name}.turn" if turn else nudge.name,
        # What Flower shows and searches. It finds a run's tasks by `kwargs:run=ID`.
        "argsrepr": f"({nudge.summary})",
        "kwargsrepr": repr({"run": nudge.scope}),
    }
    if turn:
        options |= {"time_limit": NO_TIME_LIMIT, "soft_time_limit": NO_TIME_LIMIT}
    if nudge.timeout:
        options |= {
            "soft_time_limit": nudge.timeout + _GRACE,
            "time_limit": nudge.timeout + _GRACE + _TO_UNWIND,
        }
    if nudge.soft_timeout:
        options["soft_time_limit"] = nudge.soft_timeout
    # Past `Signature.__new__` and `__init__`, which cost more than all the rest of a message.
    signature = dict.__new__(Signature)
    kwargs = {"job": nudge.job, "name": nudge.name}
    dict.update(
        signature, task=task, args=(), kwargs=kwargs, options=options, subtask_type=None, immutable=False
    )
    signature._app = app
    return signature
