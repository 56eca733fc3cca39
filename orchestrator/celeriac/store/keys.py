"""The keys of runs, beside the engine's. A round's `data` also holds its `plan`, its `answer` and a
program's `state`."""

from celeriac_workers.engine.keys import Key

run = Key("run", "hash")
"""By run: its document under `run`, a top-level run's `context`, and a mark for each request that
steered it."""
log = Key("log", "list")
"""By run: the conversation, append-only. See `log.py`."""
inbox = Key("inbox", "list")
"""By run: messages that wait for the next turn."""
events = Key("events", "list")
"""By run. An event's id is its position, from 1."""
rounds = Key("rounds", "list")
"""By run: round ids. A round's position is its turn."""
children = Key("children", "list")
"""By run: its sub-agents."""
live = Key("live", "sorted")
"""By top-level run: the runs below it that have not ended."""
reserved = Key("reserved", "sorted")
"""By run: the jobs that have reserved a turn of its budget."""
specs = Key("specs", "hash")
"""Digest -> a frozen system prompt and tools."""
spec_users = Key("spec_users", "sorted")
"""By digest: the runs that have it."""
index = Key("index", "sorted")
"""By `AGENT:STATUS`, where `*` is any, or by a tag: runs by their start, those that need a person on top."""
ids = Key("ids", "sorted")
"""All runs, for finding one by the start of its id."""
ended = Key("ended", "sorted")
"""Top-level runs that have ended, by when, unless history has them as they are."""
warming = Key("warming", "hash")
"""Digest -> the sub-agent that is filling the prompt cache, or until when it is filled."""
tenants = Key("tenants", "hash")
"""A tenant's digest -> its name, its budgets, and what it has spent this day and month."""
usage = Key("usage", "hash")
"""By that digest, or `none`: `DAY|AGENT` -> what was spent. Days count from 1970, in UTC."""
promised = Key("promised", "sorted")
"""By that digest: the turns that have reserved a part of its budget."""
metrics = Key("metrics", "hash")
hour = Key("hour", "hash")
"""By the hour of the day. See `metrics.lua`."""
models = Key("models", "hash")
"""Model -> what refusals have shown of it, by endpoint, and until when its accounts may be limited."""
accounts = Key("accounts", "hash")
"""A digest of a credential and a model -> how the API limits it now."""
prompts = Key("prompts", "hash")
"""By map: an item's index -> its preview and, on a second line, its first message. Until it starts."""
open_items = Key("open_items", "sorted")
failed_items = Key("failed_items", "sorted")
"""By map: those items' runs, by their index."""
gathering = Key("gathering", "hash")
"""A digest of what the requests of a batch share -> the round of the batch that takes more."""
requests = Key("requests", "hash")
"""By a batch's round: a place -> its request, until the API has the batch."""
batched = Key("batched", "hash")
"""By a batch's round: a place -> its turn, until its result is delivered."""
recorded = Key("recorded", "sorted")
"""Top-level runs that history may hold: by their last use, or at the far end while its copy is behind."""
forgotten = Key("forgotten", "sorted")
"""Top-level runs that are deleted here and not yet in history, by when."""
