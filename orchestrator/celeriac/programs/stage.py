"""One stage of a program: go on from the last round's outcomes, and send out the calls that block it."""

import asyncio
import hashlib
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import msgspec

from celeriac.claude.context import Memo
from celeriac.programs.record import Stage, stages
from celeriac.store.calls import adopt_jobs
from celeriac.store.run_store import RunStore
from celeriac.store.schema import JobDoc, new_id
from celeriac.store.spec import Spec
from celeriac.store.turns import Report, TurnClaim
from celeriac.turn import references
from celeriac.turn.members import Members
from celeriac.turn.next_round import NextRound
from celeriac.turn.plan import MAX_INPUT_BYTES, TooLarge
from celeriac.turn.setup import Setup
from celeriac_workers import telemetry
from celeriac_workers.engine.schema import place_of
from celeriac_workers.engine.verdicts import Again, Lost, Settled, Verdict
from celeriac_workers.loops import engine_loop
from celeriac_workers.text import dump, repair, shorten
from celeriac_workers.tools.call import ToolError, cancelled_on_stop

if TYPE_CHECKING:
    from celeriac.programs.sandbox import Outcomes, Stop

MAX_STAGES, MAX_CALLS_IN_ALL = 10_000, 100_000
MAX_RESULTS_BYTES, MAX_OUTPUT_BYTES = 100_000_000, 4_000_000
_MOST_FAULTS = 3


async def take_stage(setup: Setup, store: RunStore, claim: TurnClaim) -> Verdict:
    with NextRound(store, claim) as next_round:
        stage = _Stage(setup, store, claim, await store.turns.spec(claim.grant.config.spec))
        try:
            with cancelled_on_stop(claim):
                if lacking := await stage.members.lacks_a_key():
                    return Again(1, f"no worker that takes turns has the tool '{lacking}' yet")
                stop = await stage.run()
            return await stage.keep(stop, next_round)
        except asyncio.CancelledError:
            return Lost()
        except ToolError as error:
            return await stage.fail(str(error))
        except Exception as error:
            telemetry.log_failure(f"The program {claim.scope}", error)
            if claim.grant.failures < _MOST_FAULTS:
                return Again(1, f"the stage raised {type(error).__name__}")
            return await stage.fail(f"The worker could not run the program ({type(error).__name__}).")


class _Stage:
    def __init__(self, setup: Setup, store: RunStore, claim: TurnClaim, spec: Spec) -> None:
        self._store, self._claim, self._grant, self._spec = store, claim, claim.grant, spec
        self.members = Members(store, claim, spec, setup)
        self._last = msgspec.json.decode(self._grant.plan or b"{}", type=Stage)
        self._now, self._printed = time.time_ns() // 10**6, ""

    async def run(self) -> "Stop":
        from celeriac.programs import sandbox

        grant, round_id = self._grant, place_of(self._claim.job)[0]
        if not self._spec.library:
            raise ToolError("This run has no tools for programs.")
        [message] = await self._store.turns.context(self._claim)
        code = msgspec.json.decode(message)["content"][0]["text"]
        program = sandbox.Program(code, self._spec.library, self._claim.scope, self._earlier)

        async def advance(state: bytes | None, outcomes: "Outcomes", now: int, check: bool = False) -> "Stop":
            return await asyncio.to_thread(sandbox.advance, program, state, outcomes, now, check)

        if not grant.turn:
            return await advance(None, {}, self._now, check=True)
        jobs = (
            adopt_jobs(round_id, grant.docs)
            if grant.docs
            else (await self._store.calls.whole_round(round_id)).calls
        )
        outcomes = await self._outcomes(self._last, jobs, grant.outputs)
        self._printed = "".join(_edit_of(job) for job in jobs if job.decisions)
        if grant.state and self._last.interpreter == sandbox.VERSION:
            try:
                return await advance(grant.state, outcomes, self._now)
            except sandbox.Unloadable:
                pass
        # After an import, or under another interpreter: run it again on the recorded outcomes.
        state: bytes | None = None
        past: Outcomes = {}
        for past_round, stage in await stages(self._store, self._claim.scope):
            stop = await advance(state, past, stage.now)
            if stop.error or _digest(stop) != stage.digest:
                raise ToolError(
                    "The program cannot be rebuilt after a change of interpreter, so it was stopped."
                )
            calls = (await self._store.calls.whole_round(past_round)).calls
            state, past = stop.state, await self._outcomes(stage, calls, [], list(stop.calls))
        return await advance(state, past, self._now)

    async def _outcomes(
        self, stage: Stage, jobs: list[JobDoc], outputs: list[bytes], ids: list[int] | None = None
    ) -> "Outcomes":
        if sum(job.size for job in jobs) > MAX_RESULTS_BYTES:
            raise ToolError(
                f"Line {stage.line}: the results are over {MAX_RESULTS_BYTES // 10**6} MB together."
            )
        outputs = outputs or await self._store.calls.starts(jobs, "out", None)
        return {
            call: (bool(job.failure), output)
            for call, job, output in zip(ids or stage.ids, jobs, outputs, strict=True)
        }

    def _earlier(self, name: str) -> Any:
        async def load() -> bytes:
            parent = (await self._store.runs.get(self._claim.scope)).parent
            return await references.output(self._store, parent or "", name)

        return msgspec.json.decode(engine_loop.wait(load()))

    async def keep(self, stop: "Stop", next_round: NextRound) -> Verdict:
        from celeriac.programs import sandbox

        last = self._last
        self._printed += stop.printed
        if stop.error:
            raise ToolError(stop.error)
        if last.printed_so_far + len(self._printed) > MAX_OUTPUT_BYTES:
            raise ToolError(f"The program has printed over {MAX_OUTPUT_BYTES // 10**6} MB.")
        if not stop.calls:
            return await self._finish(stop.value)
        if self._grant.turn >= MAX_STAGES or last.calls_so_far + len(stop.calls) > MAX_CALLS_IN_ALL:
            limits = f"{MAX_CALLS_IN_ALL:,} calls, and waits at most {MAX_STAGES:,} times"
            raise ToolError(f"Line {stop.line}: a program makes at most {limits}.")
        planner = self.members.planner()
        try:
            for name, arguments in stop.calls.values():
                await planner.add_invocation({"name": name, "arguments": arguments}, 0)
        except TooLarge:
            raise ToolError(
                f"Line {stop.line}: the arguments are over {MAX_INPUT_BYTES >> 20} MB together."
            ) from None
        await self.members.read_keys(planner)
        stage = Stage(
            ids=list(stop.calls),
            digest=_digest(stop),
            now=self._now,
            interpreter=sandbox.VERSION,
            line=stop.line,
            printed=repair(self._printed),
            printed_so_far=last.printed_so_far + len(self._printed),
            calls_so_far=last.calls_so_far + len(stop.calls),
            sent=Counter(last.sent)
            + Counter(m.name for m in planner.members if not (m.read_only or m.invalid)),
        )
        round_id = next_round.send(zip(planner.members, planner.inputs, strict=True))
        await self._commit(round_id, calls=len(stop.calls), plan=msgspec.json.encode(stage), state=stop.state)
        return Settled()

    async def _finish(self, value: Any) -> Verdict:
        if printed := await self._all_printed():
            value = printed if value is None else {"printed": printed, "returned": value}
        if len(answer := dump(value)) > MAX_OUTPUT_BYTES + len(printed):
            raise ToolError(f"The program ran to its end, but returned over {MAX_OUTPUT_BYTES // 10**6} MB.")
        await self._commit(new_id(), answer=answer)
        return Settled()

    async def fail(self, error: str) -> Verdict:
        """Claude gets the line, the error, and what had already run."""
        parts = [shorten(error.strip(), 10_000), await self._what_ran()]
        parts += [f"It printed:\n{printed}"] if (printed := await self._all_printed()) else []
        text, reason = repair(shorten("\n\n".join(parts), MAX_OUTPUT_BYTES)), error.strip().splitlines()[-1]
        await self._commit(new_id(), answer=text.encode(), failure=repair(shorten(reason, 500)))
        return Settled("FAILURE", "ProgramFailed")

    async def _all_printed(self) -> str:
        past = await stages(self._store, self._claim.scope) if self._last.printed_so_far else []
        return "".join(stage.printed for _, stage in past) + self._printed

    async def _what_ran(self) -> str:
        calls = self._store.calls
        rounds = await calls.whole_rounds(await calls.round_ids(self._claim.scope))
        jobs = [job for whole in rounds for job in whole.calls]
        counts = Counter(f"{job.name} ({job.failure or 'ok'})" for job in jobs)
        lines = [f"Already run: {', '.join(f'{n} of {name}' for name, n in counts.items()) or 'no call'}."]
        writes = [job for job in jobs if job.attempt and not job.read_only]
        lines += ["These may have changed something, so do not repeat them unasked:"] * bool(writes)
        for job, given in zip(writes, await calls.starts(writes, "in", 300), strict=True):
            lines.append(f"{job.name} {given.decode(errors='ignore')} {job.failure or 'ok'}")
        return "\n".join(lines)

    async def _commit(self, round_id: str, **outcome: Any) -> None:
        await self._store.turns.commit(
            self._claim, Report(0, {}), Memo(0), "stage", [], round_id=round_id, log_length=1, **outcome
        )


def _digest(stop: "Stop") -> str:
    return hashlib.sha256(dump(list(stop.calls.values()))).hexdigest()[:16]


def _edit_of(job: JobDoc) -> str:
    edits = [made.edit for made in job.decisions if made.edit]
    return f"[A person changed a call of {job.name} to {shorten(edits[-1], 1000)}]\n" if edits else ""
