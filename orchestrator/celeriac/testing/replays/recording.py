"""What a replay reads from an export."""

import copy
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from celeriac.store.export_format import ExportedJob, ExportedRun
from celeriac.store.run_store import read_export
from celeriac.testing.script import Error, Reply, Transcript, text_of
from celeriac_workers.engine.verdicts import Failed, Returned, Verdict
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.options import check_options
from celeriac_workers.tools.tool import Tool

_NOT_FROM_THE_MODEL = ("compaction", "thinking", "redacted_thinking")


def call_of(job: ExportedJob) -> tuple[str, Any]:
    return job.name, json.loads(job.input)


def outcome_of(job: ExportedJob) -> Any:
    return {job.failure: job.output} if job.failure else json.loads(job.output or "null")


def key_of(call: tuple[str, Any]) -> str:
    return json.dumps(call, sort_keys=True)


def was_edited(job: ExportedJob) -> bool:
    return any(made.edit for made in job.decisions)


class Recording:
    def __init__(self, exported: str) -> None:
        self.runs = {run.run.id: run for run in read_export(exported)}
        self.root = next(iter(self.runs.values()))

    def log(self, run: ExportedRun) -> list[dict[str, Any]]:
        return [msgspec.json.decode(message) for message in run.log]

    def opening(self, run: ExportedRun) -> list[dict[str, Any]]:
        """The messages before its first reply."""
        return self.log(run)[: run.rounds[1].reply_at if run.rounds[1:] else None]

    def follow_ups(self) -> Iterator[list[dict[str, Any]]]:
        """What a person sent after each answer."""
        log = self.log(self.root)
        for before, after in zip(self.root.rounds[1:], self.root.rounds[2:], strict=False):
            said = [
                block for message in log[before.reply_at + 1 : after.reply_at] for block in message["content"]
            ]
            if before.answer and said:
                yield said

    def batches(self, run: ExportedRun) -> list[tuple[int, list[ExportedJob]]]:
        """Each turn that made calls, with its number."""
        return [(number, found.calls) for number, found in enumerate(run.rounds) if found.calls]


class RecordedModel:
    """A script. It knows a conversation by its first message, and by its agent's name in `metadata`. Those
    that share both are begun in their recorded order, and then known by their first reply."""

    def __init__(self, recording: Recording) -> None:
        self._conversations: dict[tuple[str, str], deque[list[Reply]]] = defaultdict(deque)
        for run in recording.runs.values():
            log = recording.log(run)
            replies = [_reply(message["content"]) for message in log if message["role"] == "assistant"]
            if log and not run.run.config.program:
                known_by = (run.run.agent, text_of(log[0]["content"]))
                self._conversations[known_by].append([one for one in replies if one.content])

    def __call__(self, transcript: Transcript) -> Reply | Error:
        alike = self._conversations[transcript.body["metadata"]["user_id"], transcript.prompt]
        replies = alike[0] if alike else []
        if said := [message["content"] for message in transcript.messages if message["role"] == "assistant"]:
            replies = next((one for one in alike if one and one[0] == _reply(said[0])), replies)
        else:
            alike.rotate(-1)
        if transcript.turn < len(replies):
            return replies[transcript.turn]
        return Error(400, "invalid_request_error", "The recording ends here.")


def _reply(blocks: list[dict[str, Any]]) -> Reply:
    kept = [block for block in blocks if block["type"] not in _NOT_FROM_THE_MODEL]
    return Reply(kept, "pause_turn" if kept and kept[-1]["type"] == "server_tool_use" else None)


class _AnyArguments:
    def __init__(self) -> None:
        self.schema, self.context = {"type": "object"}, ["context"]
        self.names: list[str] = []
        self.resources: Mapping[str, Any] = {}

    def validate(self, arguments: bytes) -> dict[str, Any]:
        return {}


class RecordedTools:
    """Answers each call with what the same call gave. No tool's code runs."""

    def __init__(self, recording: Recording) -> None:
        self.has_missed = False
        self._outcomes: dict[str, deque[ExportedJob]] = defaultdict(deque)
        for run in recording.runs.values():
            if run is recording.root or (run.run.config.program and run.run.parent == recording.root.run.id):
                for job in (
                    job for _, calls in recording.batches(run) for job in calls if job.state == "done"
                ):
                    # What Claude had asked for is not kept with an edited call.
                    self._outcomes[job.name if was_edited(job) else key_of(call_of(job))].append(job)

    def stand_in(self, tool: Tool) -> Tool:
        def answer(context: Context) -> Verdict:
            call = (tool.name, json.loads(context._claim.grant.input))
            if not (known := self._outcomes[key_of(call)] or self._outcomes[tool.name]):
                self.has_missed = True
                return Failed("This call is not in the recording.", "NotRecorded")
            job = known.popleft() if len(known) > 1 else known[0]
            if job.failure:
                return Failed(job.output, "Recorded", job.failure)
            return Returned(job.output.encode(), job.attachments.encode())

        # An edit is made again, so that Claude is told of it as it was then.
        given = {"allowed_callers": tool.options.allowed_callers, "approval": tool.name in self._outcomes}
        options = check_options({"name": tool.name, **given})
        stub = Tool(answer, options, _AnyArguments())
        stub.definition, stub.stands_for = copy.deepcopy(tool.definition), tool
        return stub
