"""The demo's app. Serve it with `celeriac worker -A celeriac.demo.reminders:app`."""

import asyncio
import calendar
from datetime import datetime, timedelta
from typing import Literal

import msgspec

from celeriac.app import Celeriac
from celeriac.store.budgets import Budget
from celeriac_workers.engine.wire import ask
from celeriac_workers.loops import engine_loop
from celeriac_workers.tools.call import ToolError
from celeriac_workers.tools.context import Context

app = Celeriac()
Unit = Literal["seconds", "minutes", "hours", "days", "weeks", "months", "years"]


def _read(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip().upper().replace(" ", "T", 1))
    except ValueError:
        raise ToolError(
            f"{text!r} is not a date in ISO 8601. Write it as 2030-01-31 or 2030-01-31T09:00:00."
        ) from None


@app.tool(read_only=True)
def get_current_datetime() -> str:
    """The date and time now, in ISO 8601 with the local UTC offset."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


@app.tool(read_only=True)
def add_duration_to_datetime(datetime_str: str, duration: int, unit: Unit = "days") -> str:
    """Add a duration to a date. A day that the new month lacks becomes that month's last.

    Args:
        datetime_str: The start, in ISO 8601.
        duration: How many units to add. Negative goes back.
        unit: The duration's unit.
    """
    start = _read(datetime_str)
    if unit not in ("months", "years"):
        return (start + timedelta(**{unit: duration})).isoformat()
    year, month = divmod(start.year * 12 + start.month - 1 + duration * (12 if unit == "years" else 1), 12)
    return start.replace(year, month + 1, min(start.day, calendar.monthrange(year, month + 1)[1])).isoformat()


@app.tool(idempotent=True)
async def set_reminder(content: str, timestamp: str, context: Context) -> str:
    """Store a reminder.

    Args:
        content: What to remind the user of.
        timestamp: When, in ISO 8601.
    """
    when = _read(timestamp).isoformat()
    await asyncio.sleep(0.3)  # As long as a calendar service might take, so that the overlap shows.
    # In a set, so neither a retry nor a model that repeats itself stores it twice.
    await _redis("SADD", _key(context.run_id), msgspec.json.encode([when, content]))
    return f"Reminder set for {when}: {content}"


def stored_reminders(run_id: str) -> list[tuple[str, str]]:
    stored = engine_loop.wait(_redis("SMEMBERS", _key(run_id)))
    return sorted(msgspec.json.decode(reminder, type=tuple[str, str]) for reminder in stored)


def _key(run_id: str) -> str:
    return f"{app.binding.locate().queue_prefix}reminders:{run_id}"


async def _redis(*command: str | bytes) -> list[bytes]:
    connection = await app.binding.locate().connect()
    try:
        reply: list[bytes] = await ask(connection, *command)
        return reply
    finally:
        await connection.disconnect()


assistant = app.agent(
    "assistant",
    tools=[get_current_datetime, add_duration_to_datetime, set_reminder],
    system="You set reminders. Check today's date first. Set several reminders with one batch_tool call.",
    budget=Budget(turns=10),
)
