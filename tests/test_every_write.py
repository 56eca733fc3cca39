"""A crash before and after each write of a run's life."""

import sys

import pytest

from celeriac import Celeriac
from celeriac.testing import Reply, batch, call
from support.fleet import PATIENCE, until


def assert_most_died(fleet, points):
    """Messages and text may come in one step or in two, so the last few writes need not happen."""
    fleet.noted(*(f"{point} died" for point in points[: len(points) * 3 // 4]))


def end(crasher, fleet, points, turns):
    """A run can be seen to have ended before its worker has noted the last write."""
    until(lambda: points != ["never"] or fleet.ledger.count("never wrote turn.commit") == turns)
    crasher.kill()


def run_with_crashes(fleet, points):
    for point in points:
        calls = batch(
            call("read", tag=f"{point} r"), call("write", tag=f"{point} w"), call("helper", prompt="Help.")
        )
        # Held until the early call has begun, so that every run makes the same writes.
        first = Reply(["Working.", calls], hold=lambda point=point: f"start {point} r" in fleet.ledger)
        fleet.scripts |= {point: [first, lambda t: "|".join(t.outputs)], "Help.": ["Helped."]}
    crasher = fleet.spawn(sys.executable, "-m", "support.crasher", *points)
    for point in points:
        app = Celeriac(point, fleet.url)
        until(lambda app=app: app.runs(agent="lead"))
        run = app.run("run")
        read, write, helped = run.result(PATIENCE).split("|")
        assert (read, helped, len(run.children()), len(run.messages())) == (f"{point} r", "Helped.", 1, 4), (
            point
        )
        ran = fleet.ledger.count(f"start {point} w")
        assert (write == f"{point} w" and ran == 1) or ("outcome is unknown" in write and ran <= 1), point
        app.binding.disconnect()
    end(crasher, fleet, points, turns=3)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.slow
def test_a_run_ends_correctly_whichever_write_its_worker_dies_at(own, side):
    run_with_crashes(own, ["never"])
    writes = [entry.split()[-1] for entry in own.ledger if entry.startswith("never wrote")]
    assert set(writes) == {
        *("start.run", "subagents.start", "broker.push", "fetch.take", "settle.returned"),
        *("turn.append", "turn.stream", "open.round", "turn.commit"),
    }
    points = [f"{side}-{count}" for count in range(1, len(writes) + 1)]
    for at in range(0, len(points), 10):
        run_with_crashes(own, points[at : at + 10])
    assert_most_died(own, points)


def run_programs_with_crashes(fleet, points):
    for point in points:
        code = f"r = await read(tag='{point} r')\ntry:\n    w = await write(tag='{point} w')\n"
        code += "except RuntimeError as error:\n    w = str(error)\nr + '|' + w"
        fleet.scripts[point] = [call("run_code", code=code), lambda t: t.outputs[0]]
    crasher = fleet.spawn(sys.executable, "-m", "support.crasher", *points)
    for point in points:
        app = Celeriac(point, fleet.url)
        until(app.runs)
        read, _, write = app.run("run").result(PATIENCE).partition("|")
        ran = fleet.ledger.count(f"start {point} w")
        assert (read, len(app.run("run").children())) == (f"{point} r", 1), read
        assert (write == f"{point} w" and ran == 1) or ("outcome is unknown" in write and ran <= 1), point
        app.binding.disconnect()
    end(crasher, fleet, points, turns=5)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["before", "after"])
def test_so_does_a_program(own, side):
    run_programs_with_crashes(own, ["never"])
    writes = [entry.split()[-1] for entry in own.ledger if entry.startswith("never wrote")]
    points = [f"{side}-{count}" for count in range(1, len(writes) + 1)]
    for at in range(0, len(points), 6):  # Each has a worker and an interpreter of its own.
        run_programs_with_crashes(own, points[at : at + 6])
    assert_most_died(own, points)
