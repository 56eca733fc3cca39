"""Numbers and text as people read them."""

import json
import re
from collections import Counter
from typing import IO, NamedTuple

from pydantic_core import from_json

from celeriac.store.records import RunInfo, Usage, moment
from celeriac.store.schema import JobDoc

# Control characters, and those that reorder the text around them.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """So that a terminal shows an escape sequence instead of obeying it."""
    return _HIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


class Printable(NamedTuple):
    """A terminal, as a file."""

    terminal: IO[str]

    def write(self, text: str) -> None:
        self.terminal.write(printable(text))


def progress(done: int, failed: int, total: int, usd: float, seconds_left: int | None) -> str:
    """Of a map."""
    left = f", about {duration(seconds_left * 1000)} left" if seconds_left else ""
    return f"{done:,} of {total:,} items done, {failed:,} failed, {dollars(usd)}{left}"


def progress_of(run: RunInfo) -> str:
    if not (items := run.items):
        return ""
    return progress(
        items.done,
        items.failed,
        items.total,
        run.usage.usd,
        run.status.moves_by_itself and items.seconds_left,
    )


def duration(milliseconds: float) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if milliseconds >= size:
            return f"{milliseconds / size:.{int(milliseconds < 10 * size)}f} {unit}"
    return f"{max(milliseconds, 0):.0f} ms"


def dollars(usd: float) -> str:
    return f"${usd:,.{4 if 0 < usd < 1 else 2}f}"


def cost(usage: Usage) -> str:
    return "unpriced" if usage.unpriced else dollars(usage.usd)


def spent(usage: Usage) -> str:
    cached = usage.cache_read_input_tokens / max(usage.prompt_tokens, 1)
    return (
        f"{usage.prompt_tokens:,} tokens in ({cached:.0%} cached), {usage.output_tokens:,} out, {cost(usage)}"
    )


def outcome(job: JobDoc) -> str:
    if job.state == "done":
        return job.failure or "ok"
    return "queued" if job.why == "window" else job.why or job.state


def took(job: JobDoc) -> str:
    return duration(job.ended - job.started) if job.started and job.ended else ""


def most_telling(calls: list[JobDoc]) -> list[JobDoc]:
    """Those that wait, fail or run come first; a round of thousands shows only its first few."""
    return sorted(calls, key=lambda job: (job.state != "waiting", not job.failure, job.state != "running"))


def tally(calls: list[JobDoc]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(map(outcome, calls)).most_common())


def when(milliseconds: float) -> str:
    return f"{moment(milliseconds):%Y-%m-%d %H:%M:%S} UTC"


def amount(measure: str, figure: float) -> str:
    """Of a budget."""
    if figure >= 1e18:
        return "no limit"
    return dollars(figure) if measure == "usd" else f"{figure:,.0f} {measure}"


def size(count: int) -> str:
    return (
        f"{count / 1e6:.1f} MB"
        if count >= 1e6
        else f"{count / 1e3:.0f} kB"
        if count >= 1e3
        else f"{count} bytes"
    )


def pretty(stored: bytes) -> str:
    """Stored JSON, or its start. A string is shown as itself, and so is what is no JSON."""
    text = stored.decode(errors="ignore")
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return printable(text)
    return printable(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False))
