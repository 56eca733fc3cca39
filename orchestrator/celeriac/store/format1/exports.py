"""From a run in format 1, which is its keys and documents as Redis held them, to today's export."""

from typing import Any

import msgspec

from celeriac.claude.context import Memo
from celeriac.store.export_format import ExportedJob, ExportedRound, ExportedRun, RunFacts
from celeriac.store.spec import Spec, digest_of
from celeriac_workers.engine.schema import Limit, Member
from celeriac_workers.tools.tool import Rules, key_limit

_TURN_QUEUE = " turns"
_BUILT_INS = ("read_result", "sleep")


class StoredRound(msgspec.Struct):
    id: str
    docs: dict[str, dict[str, Any]]
    data: dict[str, str]


class StoredRun(msgspec.Struct):
    id: str
    run: dict[str, Any]
    spec: msgspec.Raw
    context: str
    log: list[msgspec.Raw]
    inbox: list[msgspec.Raw]
    events: list[msgspec.Raw]
    children: list[str]
    rounds: list[StoredRound]


def read(lines: list[str]) -> list[ExportedRun]:
    return convert(list(map(msgspec.json.Decoder(StoredRun).decode, lines)))


def convert(family: list[StoredRun]) -> list[ExportedRun]:
    if not {run.id for run in family}.issuperset(child for run in family for child in run.children):
        raise ValueError("a sub-agent is missing")
    specs = {old: _spec(old) for old in {bytes(run.spec) for run in family}}
    converted = [_run(run, *specs[bytes(run.spec)]) for run in family]
    converted[0].context = family[0].context
    return converted


def _run(stored: StoredRun, spec: Spec, encoded_spec: bytes) -> ExportedRun:
    old = stored.run
    if old["round"] != stored.rounds[-1].id or any(
        r.docs["round"]["scope"] != stored.id for r in stored.rounds
    ):
        raise ValueError(f"parts of run {stored.id} do not belong together")
    # The model and its parameters were not stored. The worker that takes the next turn supplies them.
    config = {name: old[name] for name in ("queue", "results_bytes", "unsafe", "notify") if name in old}
    facts = old | {
        "id": stored.id,
        "config": config | {"spec": digest_of(encoded_spec)},
        "quarantined": bool(old.get("halted")),
        "trace_context": old.get("trace"),
    }
    root = f"{stored.rounds[0].id}-body"
    return ExportedRun(
        run=msgspec.convert(facts, RunFacts),
        spec=msgspec.Raw(encoded_spec),
        log=stored.log,
        inbox=stored.inbox,
        events=stored.events,
        rounds=[_round(one, root, spec) for one in stored.rounds],
    )


def _round(stored: StoredRound, root: str, spec: Spec) -> ExportedRound:
    old = stored.docs["round"]
    return ExportedRound(
        id=stored.id,
        root=root,
        memo=msgspec.convert(old["memo"] | {"context_at": old["memo"]["live"]}, Memo),
        reply_at=old.get("reply_at", 0),
        ungathered=old.get("ungathered", False),
        plan=stored.data.get("plan", ""),
        answer=stored.data.get("answer", ""),
        calls=[_job(stored, str(index), spec) for index in range(old["size"])],
        turn=_job(stored, "body", spec),
    )


def _job(stored: StoredRound, field: str, spec: Spec) -> ExportedJob:
    old = stored.docs[field]
    rules = spec.rules.get(old["name"]) if field != "body" else None
    # Each approval answered one question, and a denial the last.
    decisions, asked = [], 0
    for decision in old.get("decisions", ()):
        answers = decision["decision"] == "approved" or (
            decision["decision"] == "denied" and old.get("gated")
        )
        asked += bool(answers)
        decisions.append(decision | {"question": asked if answers else None})
    renamed = {
        "needs_approval": old.get("gated", False),
        "wants_context": old.get("shared", False),
        "delegates": bool(rules and rules.member.delegates),
        "limits": msgspec.to_builtins(((key_limit(old["key"]),) if "key" in old else ()) + _limits(old)),
        "decisions": decisions,
        "question": asked + (old.get("why") in ("approval", "lost")),
    }
    values = {"input": "in", "output": "out", "attachments": "media", "traceback": "trace"}
    return msgspec.convert(
        old | renamed | {new: stored.data.get(f"{name}:{field}", "") for new, name in values.items()},
        ExportedJob,
    )


def _limits(old: dict[str, Any]) -> tuple[Limit, ...]:
    return (msgspec.convert(old["gate"], Limit),) if "gate" in old else ()


def _spec(encoded: bytes) -> tuple[Spec, bytes]:
    old = msgspec.json.decode(encoded)
    spec = msgspec.convert(old | {"rules": {}}, Spec)
    for name, rules in old["rules"].items():
        with_turns = rules.get("queue") == _TURN_QUEUE
        member = msgspec.convert(rules, Member)
        member.queue, member.limits = "" if with_turns else member.queue, _limits(rules)
        member.needs_approval, member.wants_context = rules.get("gated", False), rules.get("shared", False)
        member.delegates = with_turns and name not in _BUILT_INS and member.wants_context
        spec.rules[name] = Rules(member, with_turns, rules.get("gate", {}).get("per"), "key" in rules)
    return spec, msgspec.json.encode(spec)
