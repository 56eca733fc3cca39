"""The engine's keys. All are under the app's prefix, and none has an expiry. Lua opens them by these
names."""

from typing import Literal, NamedTuple


def prefix(app_name: str) -> str:
    """The braces keep an app in one slot of a cluster."""
    return f"celeriac:{{{app_name}}}:"


class Key(NamedTuple):
    name: str
    type: Literal["hash", "sorted", "list"]

    def __call__(self, subject: str | None = None) -> str:
        return self.name if subject is None else f"{self.name}:{subject}"


meta = Key("meta", "hash")
"""The format, the server last seen, the clock, and who does the upkeep."""
round = Key("round", "hash")
"""By round: its document under `round`, and one per job under `0`, `1`, ... and `body`."""
data = Key("data", "hash")
"""By round: its jobs' bytes, under `in:N`, `out:N`, `media:N` and `traceback:N`. See `pieces.py`."""
sent = Key("sent", "sorted")
"""By queue: the jobs that are queued, by when their message went out."""
queues = Key("queues", "hash")
"""Queue -> when its newest claimed message went out, and the state of `sharing.lua`."""
backlogs = Key("backlogs", "sorted")
"""By queue: the rounds that have jobs behind their window."""
line = Key("line", "sorted")
"""By name, such as `limit:NAME` or `window:ROUND:QUEUE`: held jobs, by their place."""
flows = Key("flows", "hash")
"""By line: a flow -> its newest job there. See `places.lua`."""
timers = Key("timers", "sorted")
"""`FILE|SUBJECT` by when it is due. See `chores.lua`."""
claimants = Key("claimants", "hash")
"""Worker process -> its last heartbeat."""
workers = Key("workers", "hash")
"""Worker process -> what it says of itself."""
claims = Key("claims", "hash")
"""By worker process: token -> its job and the limits that it holds, with spaces between."""
serves = Key("serves", "hash")
"""Worker process on our pool -> the jobs that it has code for."""
kept = Key("kept", "hash")
"""By token: a message that is no job, and its queue, until its task is done."""
landing = Key("landing", "list")
"""By `CLAIMANT:QUEUE`: a message that has woken that process, until it fetches."""
landings = Key("landings", "sorted")
"""Those lists, by when their process last announced them."""
shortcut = Key("shortcut", "list")
"""By `turn:QUEUE` or `call:QUEUE`: an attached app's messages on their way to our pool."""
shortcuts = Key("shortcuts", "hash")
"""Those lists -> the processes that serve their queue. See `shortcuts.lua`."""
limits = Key("limits", "hash")
"""Limit -> its settings, while it is in use."""
taken = Key("taken", "sorted")
"""By limit: the jobs and the claims that hold it."""
starts = Key("starts", "sorted")
"""By limit: its recent starts, and the jobs on their way to one."""
