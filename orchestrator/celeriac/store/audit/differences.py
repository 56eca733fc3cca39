"""The rules: what the documents imply, set against what is stored. Nothing here reaches Redis."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from celeriac.store import keys
from celeriac.store.audit.stored import Doc, Stored
from celeriac.store.figures import label_of, round_figures
from celeriac.store.listing import NEEDS_PERSON
from celeriac.store.records import Items, Status
from celeriac.store.schema import JobDoc, RoundDoc, RunDoc
from celeriac_workers.engine import keys as engine_keys
from celeriac_workers.engine.keys import Key
from celeriac_workers.engine.ops import ANY, Cell

_NOT_YET = 9e15  # As in limits.lua.
_ASKING = ("approval", "lost", "deferred", "agent_asks", "agent_runs_and_asks")
_BUSY = ("running", "agent_runs_and_asks")
_LINE_KEEPERS = {"limit": "limits", "budget": "budget", "cache": "warming", "account": "accounts"}
_LINE_KEEPERS |= {"tenant": "tenants", "spent": "tenants"}
_OF_JOBS = (
    engine_keys.sent,
    engine_keys.line,
    engine_keys.taken,
    engine_keys.starts,
    engine_keys.timers,
    keys.reserved,
    keys.promised,
)
_OF_RUNS = (
    keys.index,
    keys.ids,
    keys.ended,
    keys.live,
    keys.spec_users,
    keys.open_items,
    keys.failed_items,
    keys.recorded,
)


@dataclass(frozen=True)
class Difference:
    text: str
    seen: list[Cell]
    """All that it rests on."""
    writes: tuple[Cell, ...] = ()
    chore: str | None = None
    """How to mend it. With neither, it cannot be."""
    whole_round: str | None = None
    """It also rests on every job of this round."""


@dataclass(frozen=True)
class _Entry:
    """A member that a document puts into a sorted set."""

    key: Key
    subject: str | None
    member: str
    score: float
    exact: bool = False


def find(stored: Stored, key_names: set[str]) -> Iterator[Difference]:
    yield from (Difference(text, [cell]) for text, cell in stored.unreadable)
    for name, subject in stored.names:
        if name not in key_names:
            yield Difference(f"the key {name}:{subject} is none of ours", [])
    yield from _memberships(stored)
    for found in stored.rounds.values():
        if _is_settled(stored, found.doc):
            yield from _round(stored, found)
    for run in stored.runs.values():
        yield from _run(stored, run)
    yield from _claims(stored)
    yield from _unattended(stored)
    yield from _orphans(stored)


def _root(stored: Stored, run: RunDoc) -> Doc[RunDoc] | None:
    return stored.runs.get(run.root or run.id)


def _is_hidden(stored: Stored, run: RunDoc) -> bool:
    root = _root(stored, run)
    return bool(root and (root.doc.importer or root.doc.removed))


def _is_settled(stored: Stored, found: RoundDoc) -> bool:
    """Not on its way in or out."""
    run = stored.runs.get(found.scope)
    return found.revived is None and (found.disposable or bool(run and not _is_hidden(stored, run.doc)))


def _context(stored: Stored, run_id: str) -> list[Cell]:
    """What shows that a run has not been pruned or imported since it was read."""
    run = stored.runs.get(run_id)
    return [stored.cell(keys.run, (run and run.doc.root) or run_id, "run")]


def _job_entries(stored: Stored, found: RoundDoc, job: JobDoc) -> Iterator[_Entry]:
    if job.state == "queued":
        yield _Entry(engine_keys.sent, job.queue, job.id, job.sent or 0, exact=True)
    if job.line:
        yield _Entry(engine_keys.line, job.line, job.id, job.index or 0)
    if job.due:
        yield _Entry(engine_keys.timers, None, f"jobs|{job.id}", job.due)
    for limit in job.limits if job.admitted else ():
        yield _Entry(engine_keys.taken, limit.name, job.id, 0)
    if job.promised:
        yield _Entry(keys.promised, job.promised, job.id, 0)
    owner = stored.runs.get(found.scope) if job.reserved else None
    while owner:
        yield _Entry(keys.reserved, owner.doc.id, job.id, 0)
        owner = stored.runs.get(owner.doc.parent or "")


def _run_entries(run: RunDoc) -> Iterator[_Entry]:
    rank = int(run.order) + NEEDS_PERSON * run.asks
    for agent in ("*", run.agent):
        for status in ("*", run.status):
            yield _Entry(keys.index, f"{agent}:{status}", run.id, rank, exact=True)
    for tag in run.tags:
        yield _Entry(keys.index, tag, run.id, rank, exact=True)
    yield _Entry(keys.ids, None, run.id, 0)
    yield _Entry(keys.spec_users, run.config.spec, run.id, 0)
    if run.recorded:
        yield _Entry(keys.recorded, None, run.id, run.updated if run.copy == "kept" else 9e13)
    if run.status.has_ended and not run.root and run.copy != "kept":
        yield _Entry(keys.ended, None, run.id, run.updated)
    if run.root and not run.status.has_ended:
        yield _Entry(keys.live, run.root, run.id, 0)
    if run.item is not None and run.status != Status.DONE:
        key = keys.failed_items if run.status.has_ended else keys.open_items
        yield _Entry(key, run.parent, run.id, run.item, exact=True)


def _expected(stored: Stored) -> Iterator[tuple[_Entry, list[Cell]]]:
    for run in stored.runs.values():
        if not _is_hidden(stored, run.doc):
            yield from ((entry, [run.cell, *_context(stored, run.doc.id)]) for entry in _run_entries(run.doc))
    for found in stored.rounds.values():
        for job in stored.jobs[found.doc.id].values() if _is_settled(stored, found.doc) else ():
            yield from ((entry, [job.cell]) for entry in _job_entries(stored, found.doc, job.doc))
        for queue, window in found.doc.windows.items():
            if window.behind:
                yield _Entry(engine_keys.backlogs, queue, found.doc.id, 0), [found.cell]
    for claimant in stored.subjects(engine_keys.claims):
        for token, held in stored.hashes[engine_keys.claims.name, claimant].items():
            for limit in held.split()[1:]:
                yield (
                    _Entry(engine_keys.taken, limit, token, 0),
                    [stored.cell(engine_keys.claims, claimant, token)],
                )


def _witness(stored: Stored, key: Key, member: str, score: float) -> list[Cell] | None:
    """The document that would have put this member there. None if it needs none, or may be on its way."""
    if key is engine_keys.backlogs:
        return [stored.cell(engine_keys.round, member, "round")]
    if key in _OF_RUNS:
        run = stored.runs.get(member)
        return None if run and _is_hidden(stored, run.doc) else [stored.cell(keys.run, member, "run")]
    if key is engine_keys.timers:
        file, _, member = member.partition("|")
        if file != "jobs":
            return None
    elif key is engine_keys.starts and score < _NOT_YET:
        return None
    elif ":" in member:
        return [stored.cell(engine_keys.claims, member.partition(":")[0], member)]
    round_id, _, field = member.rpartition("-")
    found, job = stored.rounds.get(round_id), stored.jobs[round_id].get(field)
    if (found and found.doc.revived is not None) or (key is engine_keys.starts and job and job.doc.admitted):
        return None
    # A job that is missed in the reading of a new round or run proves nothing.
    scope = (
        _context(stored, found.doc.scope) if found else [stored.cell(engine_keys.round, round_id, "round")]
    )
    return [
        stored.job_cell(member),
        *(scope if not found or not _is_settled(stored, found.doc) or key is keys.reserved else ()),
    ]


def _memberships(stored: Stored) -> Iterator[Difference]:
    expected = set()
    for entry, witnesses in _expected(stored):
        expected.add((entry.key.name, entry.subject, entry.member))
        cell = stored.cell(entry.key, entry.subject, entry.member)
        if cell.value is None or (entry.exact and cell.value != entry.score):
            problem = "lacks" if cell.value is None else "has the wrong score for"
            text = f"{entry.key(entry.subject)} {problem} {entry.member}"
            yield Difference(text, [cell, *witnesses], (replace(cell, value=entry.score),))
    by_name = {key.name: key for key in (*_OF_JOBS, *_OF_RUNS, engine_keys.backlogs)}
    for (name, subject), members in stored.sets.items():
        for member, score in members.items() if name in by_name else ():
            key = by_name[name]
            seen = (name, subject, member) not in expected and _witness(stored, key, member, score)
            # What cannot be read may well belong there.
            if seen and not any(cell in seen for _, cell in stored.unreadable):
                cell = Cell(name, subject, member, score)
                freed = f"limits|{subject}" if key in (engine_keys.taken, engine_keys.starts) else None
                text = f"{key(subject)} holds {member}, which does not belong there"
                yield Difference(text, [cell, *seen], (replace(cell, value=None),), freed)


def _changed(cell: Cell, **fields: Any) -> Cell:
    doc = msgspec.json.decode(str(cell.value)) | fields
    return replace(cell, value=msgspec.json.encode({k: v for k, v in doc.items() if v is not None}).decode())


def _label(stored: Stored, job: JobDoc) -> tuple[str | None, list[Cell]]:
    """What the call should be counted under, and the sub-agent that decides that."""
    if job.why != "agent" or not job.child:
        return label_of(job), []
    child, seen = stored.runs.get(job.child), [stored.cell(keys.run, job.child, "run")]
    if not child or child.doc.status.has_ended:
        return "agent_ended", seen
    if child.doc.status == Status.RUNNING:
        return "agent_runs_and_asks" if child.doc.asks else None, seen
    return (
        "agent_paused"
        if child.doc.status == Status.PAUSED
        else "agent_asks"
        if child.doc.asks
        else "agent_waits",
        seen,
    )


def _round(stored: Stored, found: Doc[RoundDoc]) -> Iterator[Difference]:
    doc, jobs = found.doc, stored.jobs[found.doc.id]
    calls = sorted(
        (job.doc for job in jobs.values() if job.doc.index is not None), key=lambda job: job.index or 0
    )
    figures = round_figures(calls)
    if doc.disposable:  # It belongs to no run any more.
        figures = {"open": figures["open"]}
    out, behind = (
        Counter(job.queue for job in calls if job.state == s or job.why == s) for s in ("queued", "window")
    )
    windows = {
        queue: {
            "size": doc.windows[queue].size if queue in doc.windows else 32,
            "out": out[queue],
            "behind": behind[queue],
        }
        for queue in {*doc.windows, *out, *behind}
    }
    stated = msgspec.to_builtins(msgspec.structs.asdict(doc))
    if wrong := {
        name: value for name, value in (figures | {"windows": windows}).items() if stated[name] != value
    }:
        text = "; ".join(f"{name} is {stated[name]} and should be {value}" for name, value in wrong.items())
        yield Difference(
            f"round {doc.id}: {text}", [found.cell], (_changed(found.cell, **wrong),), whole_round=doc.id
        )
    if doc.memo and len(calls) < doc.size:
        yield Difference(
            f"round {doc.id} of run {doc.scope} has lost calls", [found.cell], whole_round=doc.id
        )
    if not doc.cancelled and any(
        window.behind and window.out < window.size for window in doc.windows.values()
    ):
        yield from _needs_timer(stored, f"round {doc.id} has room in a window", found.cell, "windows", doc.id)
    if doc.walked is not None or (doc.disposable and not doc.open):
        yield from _needs_timer(
            stored, f"round {doc.id} is half released or cancelled", found.cell, "rounds", doc.id
        )
    if not doc.disposable:
        for job in jobs.values():
            yield from _job(stored, found, job)


def _job(stored: Stored, found: Doc[RoundDoc], job: Doc[JobDoc]) -> Iterator[Difference]:
    doc = job.doc
    start_over = (_changed(found.cell, revived=0),), f"resume|{found.doc.scope}"
    label, child = _label(stored, doc) if doc.index is not None else (None, [])
    if label == "agent_ended":
        yield Difference(
            f"call {doc.id} waits for a sub-agent that is over", [job.cell, found.cell, *child], *start_over
        )
    elif label != doc.counted:
        text = f"call {doc.id} is counted as {doc.counted}, and should be as {label}"
        yield Difference(text, [job.cell, *child], (_changed(job.cell, counted=label),))
    if doc.batch and (batch := stored.cell(engine_keys.round, doc.batch, "round")).value is None:
        writes = (_changed(job.cell, state="idle", why=None, batch=None), *start_over[0])
        text = f"turn {doc.id} waits for a batch that is gone"
        yield Difference(text, [job.cell, found.cell, batch], writes, start_over[1])
    if doc.state == "running":
        claim = stored.cell(engine_keys.claims, (doc.token or "").partition(":")[0], doc.token or "")
        if claim.value is None:
            writes = (_changed(job.cell, token=None), *start_over[0])
            yield Difference(
                f"job {doc.id} runs with no claim", [job.cell, found.cell, claim], writes, start_over[1]
            )
    earlier = stored.jobs[found.doc.id].get(str(doc.after))
    follows = bool(earlier and earlier.doc.state != "done" and earlier.doc.before == doc.index)
    stranded = doc.state == "held" and not (
        doc.line or doc.due or doc.why == "paused" or (doc.why == "order" and follows)
    )
    unreleased = doc.state == "idle" and doc.index is not None and found.doc.memo and found.doc.walked is None
    if (stranded or unreleased) and not found.doc.cancelled:
        writes = (
            _changed(job.cell, state="held", why="paused", after=doc.after if follows else None),
            *start_over[0],
        )
        text = f"job {doc.id} is {doc.state}, and nothing will release it"
        yield Difference(text, [job.cell, found.cell], writes, start_over[1], whole_round=found.doc.id)


def _run(stored: Stored, run: Doc[RunDoc]) -> Iterator[Difference]:
    doc, seen = run.doc, [run.cell, *_context(stored, run.doc.id)]
    if doc.importer or doc.removed:
        yield from _needs_timer(
            stored, f"run {doc.id} is half imported or removed", run.cell, "prune", doc.id
        )
    if _is_hidden(stored, doc):
        return
    if doc.config.spec not in stored.specs:
        yield Difference(
            f"run {doc.id} has lost its tools and system prompt",
            [*seen, Cell(keys.specs.name, None, doc.config.spec)],
        )
    if doc.items:
        yield from _map(stored, run, doc.items)
    if doc.status.has_ended or doc.items:
        return
    found, body = stored.rounds.get(doc.round), stored.jobs[doc.round].get("body")
    seen += [stored.cell(engine_keys.round, doc.round, field) for field in ("round", "body")]
    if not (found and body):
        yield Difference(f"run {doc.id} has lost its newest round", seen, chore=f"status|{doc.id}")
    elif found.doc.revived is not None or found.doc.resumed is not None:
        timers = [stored.timer(file, doc.id) for file in ("resume", "imports")]
        if all(timer.value is None for timer in timers):
            yield Difference(f"run {doc.id} is half resumed", [*seen, *timers], chore=f"resume|{doc.id}")
    elif (timer := stored.timer("status", doc.id)).value is None:
        yield from _status(doc, found, body.doc, [*seen, timer])


def _map(stored: Stored, run: Doc[RunDoc], items: Items) -> Iterator[Difference]:
    doc = run.doc
    counts = Counter(child.doc.counted for child in stored.runs.values() if child.doc.parent == doc.id)
    # An item that changes also changes its map.
    if counts != items.counts:
        mended = msgspec.to_builtins(replace(items, counts=dict(counts)))
        text = f"map {doc.id} counts {items.counts}, and should count {dict(counts)}"
        yield Difference(text, [run.cell], (_changed(run.cell, items=mended),), f"maps|{doc.id}")
    is_idle = items.started == items.done + items.failed and (items.complete or items.started < items.total)
    if is_idle and doc.status.moves_by_itself and stored.timer("status", doc.id).value is None:
        yield from _needs_timer(stored, f"map {doc.id} has no item under way", run.cell, "maps", doc.id)


def _status(run: RunDoc, found: Doc[RoundDoc], body: JobDoc, seen: list[Cell]) -> Iterator[Difference]:
    counts, still_open = found.doc.counts, found.doc.open
    if run.cancelling:
        if not still_open:
            yield Difference(f"run {run.id} should be cancelled by now", seen, chore=f"status|{run.id}")
        return
    dormant = sum(count for label, count in counts.items() if label not in _BUSY)
    paused = bool(run.paused or "agent_paused" in counts)
    waits = 0 < still_open == dormant or body.batch
    status = Status.PAUSED if paused else Status.WAITING if waits else Status.RUNNING
    asks = paused or any(label in counts for label in _ASKING)
    if (run.status, run.asks) != (status, asks):
        text = f"run {run.id} is {run.status}{'*' * run.asks}, and should be {status}{'*' * asks}"
        yield Difference(text, seen, chore=f"status|{run.id}")
    if not run.paused and body.state == "idle" and not (found.doc.armed and still_open):
        writes = (_changed(found.cell, revived=0),)
        yield Difference(
            f"run {run.id} has a next turn that nothing will send", seen, writes, f"resume|{run.id}"
        )


def _claims(stored: Stored) -> Iterator[Difference]:
    for claimant in stored.subjects(engine_keys.claims):
        known = stored.cell(engine_keys.claimants, None, claimant)
        for token in stored.hashes[engine_keys.claims.name, claimant] if known.value is None else ():
            cell = stored.cell(engine_keys.claims, claimant, token)
            yield Difference(
                f"the claim {token} belongs to no worker", [cell, known], chore=f"claims|{token}"
            )


def _needs_timer(stored: Stored, text: str, cell: Cell, file: str, subject: str) -> Iterator[Difference]:
    if (timer := stored.timer(file, subject)).value is None:
        yield Difference(f"{text}, and nothing will attend to it", [cell, timer], chore=timer.field)


def _unattended(stored: Stored) -> Iterator[Difference]:
    for line in stored.subjects(engine_keys.line):
        kind, _, subject = line.partition(":")
        if kind in _LINE_KEEPERS:
            exists = Cell(engine_keys.line.name, line, None, ANY)
            yield from _needs_timer(stored, f"jobs wait in line {line}", exists, _LINE_KEEPERS[kind], subject)
    for name in stored.hashes[engine_keys.limits.name, None]:
        if (engine_keys.taken.name, name) not in stored.names and (
            timer := stored.timer("limits", name)
        ).value is None:
            seen = [stored.cell(engine_keys.limits, None, name), Cell(engine_keys.taken.name, name), timer]
            yield Difference(f"the limit {name} is kept, though it is not in use", seen, chore=timer.field)


def _orphans(stored: Stored) -> Iterator[Difference]:
    def orphan(key: Key, subject: str, owner: Cell) -> Iterator[Difference]:
        if owner.value is None:
            seen = [Cell(key.name, subject, None, ANY), owner]
            yield Difference(f"{key(subject)} belongs to nothing", seen, (Cell(key.name, subject),))

    for key in (keys.run, keys.log, keys.inbox, keys.events, keys.rounds, keys.children, keys.prompts):
        for run_id in stored.subjects(key):
            yield from orphan(key, run_id, stored.cell(keys.run, run_id, "run"))
    for key in (engine_keys.round, engine_keys.data, keys.requests, keys.batched):
        for round_id in stored.subjects(key):
            yield from orphan(key, round_id, stored.cell(engine_keys.round, round_id, "round"))
    for found in stored.rounds.values():
        if not found.doc.disposable:
            yield from orphan(engine_keys.round, found.doc.id, stored.cell(keys.run, found.doc.scope, "run"))
    for digest in stored.specs:
        if (keys.spec_users.name, digest) not in stored.names and not any(
            r.doc.config.spec == digest for r in stored.runs.values()
        ):
            seen = [Cell(keys.spec_users.name, digest), Cell(keys.specs.name, None, digest, ANY)]
            yield Difference(
                f"the spec {digest} belongs to no run", seen, (Cell(keys.specs.name, None, digest),)
            )
