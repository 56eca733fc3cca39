"""Whole runs: export, import, fork and prune."""

import time
from typing import Any

import msgspec

from celeriac import inputs
from celeriac.claude.reply import dump
from celeriac.errors import Conflict, InvalidInput
from celeriac.store.records import Status, read_job, read_round, read_run
from celeriac.store.run_store import Command, RunStore, as_dict, new_id
from celeriac.store.spec import read_spec

FORMAT, VERSION = "celeriac-run", 1
_LISTS = ("log", "inbox", "events", "children")
_IMPORTED = (
    "It was imported while live, and the original may have gone on. "
    "Check what its tools have done, then resume it."
)


class Header(msgspec.Struct):
    format: str
    version: int
    runs: int


class StoredRound(msgspec.Struct):
    id: str
    docs: dict[str, dict[str, Any]]
    data: dict[str, str]


class StoredRun(msgspec.Struct):
    """One line of an export."""

    id: str
    run: dict[str, Any]
    spec: msgspec.Raw
    context: str
    log: list[msgspec.Raw]
    inbox: list[msgspec.Raw]
    events: list[msgspec.Raw]
    children: list[str]
    rounds: list[StoredRound]


async def _load(store: RunStore, run_id: str) -> StoredRun:
    while True:
        record, ids = await store.run(run_id), await store.round_ids(run_id)
        commands: list[Command] = [
            ("HGET", f"run:{run_id}", "run"),
            ("HGET", "specs", record.spec),
            ("GET", f"shared:{run_id}"),
        ]
        commands += [("LRANGE", f"{name}:{run_id}", 0, -1) for name in _LISTS]
        commands += [("HGETALL", f"{kind}:{round_id}") for round_id in ids for kind in ("round", "data")]
        [doc], [spec], [context], log, inbox, events, children, *hashes = await store.read(*commands)
        if doc and read_run(doc).round == ids[-1]:  # Otherwise it took a turn between the reads.
            break
    rounds = [
        StoredRound(
            round_id,
            {slot: msgspec.json.decode(job) for slot, job in as_dict(docs).items()},
            {field: value.decode() for field, value in as_dict(data).items()},
        )
        for round_id, docs, data in zip(ids, hashes[::2], hashes[1::2], strict=True)
    ]
    raw = [list(map(msgspec.Raw, items)) for items in (log, inbox, events)]
    names = [child.decode() for child in children]
    return StoredRun(
        run_id,
        msgspec.json.decode(doc),
        msgspec.Raw(spec),
        context.decode(),
        raw[0],
        raw[1],
        raw[2],
        names,
        rounds,
    )


async def _restore(store: RunStore, runs: list[StoredRun], pause: str | None) -> None:
    writes: list[tuple[str, str, int]] = []
    blobs: list[bytes] = []

    def write(command: str, key: str, values: list[Any]) -> None:
        writes.append((command, key, len(values)))
        blobs.extend(value.encode() if isinstance(value, str) else bytes(value) for value in values)

    for run in runs:
        write("HSET", f"run:{run.id}", ["run", dump(run.run)])
        write("SET", f"shared:{run.id}", [run.context] if run.context else [])
        write("RPUSH", f"rounds:{run.id}", [stored.id for stored in run.rounds])
        for name in _LISTS:
            write("RPUSH", f"{name}:{run.id}", getattr(run, name))
        for stored in run.rounds:
            write(
                "HSET",
                f"round:{stored.id}",
                [part for slot, doc in stored.docs.items() for part in (slot, dump(doc))],
            )
            write("HSET", f"data:{stored.id}", [part for pair in stored.data.items() for part in pair])
    args = {"ids": [run.id for run in runs], "writes": writes} | ({"pause": pause} if pause else {})
    answer = await store.change("restore", args, *blobs, *(bytes(run.spec) for run in runs), new_work=True)
    if answer.refused:
        raise Conflict(
            f"A run {answer.value['detail']} exists already. Prune it first, or import into another app."
        )


async def export(store: RunStore, run_id: str) -> str:
    family = [await _load(store, run_id)]
    for run in family:
        family += [await _load(store, child) for child in run.children]
    lines = msgspec.json.Encoder().encode_lines([Header(FORMAT, VERSION, len(family)), *family])
    return lines.decode()


async def import_run(store: RunStore, exported: str) -> str:
    lines = [line for line in exported.removeprefix("\ufeff").split("\n") if line.strip()] or [""]
    try:
        header = msgspec.json.decode(lines[0], type=Header)
        if header.format == FORMAT and header.version > VERSION:
            raise InvalidInput(f"This export is in format {header.version}. Upgrade Celeriac to read it.")
        family = [msgspec.json.decode(line, type=StoredRun) for line in lines[1:]]
        if header.format != FORMAT or not family or len(family) != header.runs:
            raise msgspec.ValidationError(f"it holds {len(family)} of {header.runs} runs")
        ids = {run.id for run in family}
        for run in family:
            _check(run, ids)
    except (msgspec.DecodeError, KeyError, IndexError) as error:
        raise InvalidInput(f"This is not a whole Celeriac export ({error}). Export the run again.") from error
    for field in ("parent", "call", "depth"):  # A sub-agent exported alone stands alone.
        family[0].run.pop(field, None)
    await _restore(store, family, _IMPORTED)
    return family[0].id


def _check(run: StoredRun, family: set[str]) -> None:
    """A script cannot undo its writes, so a damaged export must be refused before the first."""
    inputs.check_id(run.id)
    read_spec(run.spec)
    whole = read_run(dump(run.run)).round == run.rounds[-1].id and run.run["order"].isdecimal()
    for stored in run.rounds:
        whole = whole and stored.id.isalnum() and stored.docs["round"]["scope"] == run.id
        for slot in ["body", *range(read_round(dump(stored.docs["round"])).size)]:
            read_job(dump(stored.docs[str(slot)]))
    if not (whole and family.issuperset(run.children)):
        raise msgspec.ValidationError(f"parts of run {run.id} do not belong together")


async def fork(store: RunStore, run_id: str, turn: int | None, blocks: list[dict[str, Any]] | None) -> str:
    run = await _load(store, run_id)
    last = len(run.rounds) - 1 - bool(run.rounds[-1].docs["round"]["open"])
    turn = last if turn is None else turn
    if not 0 <= turn <= last:
        raise InvalidInput(
            f"Run {run_id} can be forked at turns 0 to {last}, whose calls have ended; not at {turn}."
        )
    tip = run.rounds[turn]
    answered = "answer" in tip.data
    if answered:  # What follows is the next question, which the fork is there to replace.
        at = tip.docs["round"]["reply_at"]
        run.log[at:] = [
            reply for reply in run.log[at : at + 1] if msgspec.json.decode(reply)["role"] == "assistant"
        ]
    elif turn + 1 < len(run.rounds):
        run.log = run.log[: run.rounds[turn + 1].docs["round"]["reply_at"]]
    run.id, run.rounds, run.events, run.children = new_id(), run.rounds[: turn + 1], [], []
    run.inbox = [msgspec.Raw(dump(blocks))] if blocks else []
    for stored in run.rounds:
        stored.id, stored.docs["round"]["scope"] = new_id(), run.id
    now = time.time_ns() // 1000
    tip.docs["body"] = {key: tip.docs["body"][key] for key in ("name", "queue", "safe")} | {
        "state": "idle",
        "created": now // 1000,
    }
    tip.data.pop("in:body", None)
    kept = ("agent", "queue", "prompt", "spec", "budget", "results_bytes", "unsafe", "notify")
    run.run = {key: run.run[key] for key in kept if key in run.run} | {
        "round": tip.id,
        "turn": turn,
        "usage": {},
    }
    run.run |= {"created": now // 1000, "updated": now // 1000, "order": str(now)}
    run.run["status"] = Status.DONE if answered and not blocks else Status.RUNNING
    await _restore(store, [run], None)
    return run.id


async def prune(store: RunStore, age: float, status: Status | None) -> int:
    if status is not None and status not in (Status.DONE, Status.FAILED, Status.CANCELLED):
        raise InvalidInput(f"Runs that are {status} are live, and are never pruned. Cancel them first.")
    pruned = kept = 0
    while (
        batch := (
            await store.call("prune", {"age": age, "skip": kept} | ({"status": status} if status else {}))
        ).value
    )["seen"]:
        pruned, kept = pruned + batch["pruned"], kept + batch["seen"] - batch["pruned"]
    return pruned
