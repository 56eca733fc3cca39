"""All of an app's documents and sorted sets, read in many steps and so not of one moment."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from celeriac.store import keys
from celeriac.store.link import Link
from celeriac.store.schema import JobDoc, RoundDoc, RunDoc
from celeriac_workers.engine import keys as engine_keys
from celeriac_workers.engine.keys import Key
from celeriac_workers.engine.ops import Cell
from celeriac_workers.engine.schema import place_of

T = TypeVar("T", RunDoc, RoundDoc, JobDoc)
Name = tuple[str, str | None]
"""A key's name and its subject."""
_PAGE = 500
_WHOLE_HASHES = (
    engine_keys.round,
    engine_keys.claims,
    engine_keys.claimants,
    engine_keys.limits,
)


@dataclass
class Doc(Generic[T]):
    doc: T
    cell: Cell


@dataclass
class Stored:
    names: set[Name]
    hashes: dict[Name, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    sets: dict[Name, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    runs: dict[str, Doc[RunDoc]] = field(default_factory=dict)
    rounds: dict[str, Doc[RoundDoc]] = field(default_factory=dict)
    jobs: dict[str, dict[str, Doc[JobDoc]]] = field(default_factory=lambda: defaultdict(dict))
    """By round, and by their field there."""
    specs: set[str] = field(default_factory=set)
    unreadable: list[tuple[str, Cell]] = field(default_factory=list)

    def cell(self, key: Key, subject: str | None, name: str) -> Cell:
        """As it was read. Its value is None if it was not there."""
        values: dict[Name, Any] = self.hashes if key.type == "hash" else self.sets
        return Cell(key.name, subject, name, values.get((key.name, subject), {}).get(name))

    def job_cell(self, job: str) -> Cell:
        return self.cell(engine_keys.round, *place_of(job))

    def timer(self, file: str, subject: str) -> Cell:
        return self.cell(engine_keys.timers, None, f"{file}|{subject}")

    def subjects(self, key: Key) -> list[str]:
        return [subject for name, subject in self.names if name == key.name and subject is not None]

    def add(self, kind: type[T], doc_id: str, cell: Cell, docs: dict[str, Doc[T]], under: str) -> None:
        try:
            fields = msgspec.json.decode(str(cell.value), type=dict[str, Any])
            docs[under] = Doc(msgspec.convert(fields | {"id": doc_id}, kind), cell)
        except msgspec.DecodeError as error:
            self.unreadable.append((f"{doc_id} cannot be read: {error}", cell))
        else:
            if unknown := fields.keys() - set(kind.__struct_fields__):
                self.unreadable.append(
                    (f"{doc_id} has the field {min(unknown)!r}, which is not declared", cell)
                )


def _key(name: Name) -> str:
    return name[0] if name[1] is None else f"{name[0]}:{name[1]}"


async def read_hashes(link: Link, names: list[Name]) -> dict[Name, dict[str, str]]:
    fields = [
        [found.decode() for found in listed]
        for listed in await link.read([("HKEYS", _key(name)) for name in names])
    ]
    pages = [
        (name, listed[at : at + _PAGE])
        for name, listed in zip(names, fields, strict=True)
        for at in range(0, len(listed), _PAGE)
    ]
    hashes: dict[Name, dict[str, str]] = defaultdict(dict)
    for (name, page), values in zip(
        pages, await link.read([("HMGET", _key(name), *page) for name, page in pages]), strict=True
    ):
        hashes[name] |= {
            one: value.decode(errors="replace") for one, value in zip(page, values, strict=True) if value
        }
    return hashes


async def read_all(link: Link) -> Stored:
    types = {name: key.type for name, key in link.client.script.keys.items()}
    stored = Stored(
        {
            (name, subject if colon else None)
            for name, colon, subject in (k.partition(":") for k in await link.keys())
        }
    )
    stored.hashes = await read_hashes(
        link, [n for n in stored.names if n[0] in [key.name for key in _WHOLE_HASHES]]
    )
    stored.specs = set(await link.names("HKEYS", keys.specs()))
    run_ids = stored.subjects(keys.run)
    for run_id, doc in zip(
        run_ids, await link.values([("HGET", keys.run(i), "run") for i in run_ids]), strict=True
    ):
        if doc:
            stored.hashes[keys.run.name, run_id]["run"] = doc.decode(errors="replace")
            stored.add(RunDoc, run_id, stored.cell(keys.run, run_id, "run"), stored.runs, run_id)
    for round_id in stored.subjects(engine_keys.round):
        for name in stored.hashes[engine_keys.round.name, round_id]:
            cell = stored.cell(engine_keys.round, round_id, name)
            if name == "round":
                stored.add(RoundDoc, round_id, cell, stored.rounds, round_id)
            else:
                stored.add(JobDoc, f"{round_id}-{name}", cell, stored.jobs[round_id], name)

    names = [name for name in stored.names if types.get(name[0]) == "sorted"]
    sizes = await link.values([("ZCARD", _key(name)) for name in names])
    pages = [(name, at) for name, size in zip(names, sizes, strict=True) for at in range(0, int(size), _PAGE)]
    found = await link.read([("ZRANGE", _key(name), at, at + _PAGE - 1, "WITHSCORES") for name, at in pages])
    for (key, _), pairs in zip(pages, found, strict=True):
        stored.sets[key] |= {
            member.decode(): float(score) for member, score in zip(pairs[::2], pairs[1::2], strict=True)
        }
    return stored
