"""`agent.map`, and `celeriac map`."""

import asyncio
import csv
import io
import itertools
import json
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celeriac import Budget, Conflict, InvalidInput, RunCancelled, RunFailed, RunPaused
from celeriac.maps import report, tables
from celeriac.maps.map import Answer
from celeriac.maps.template import Template
from celeriac.testing import Error, Reply, call
from support.fleet import PATIENCE, pending, reaches, unique, until
from support.values import png

REFUSED = Error(400, "invalid_request_error", "No.")


def items(fleet, count, *replies):
    """Prompts that each get these replies, and by default their own text back."""
    script = replies or [lambda t: t.prompt]
    return [fleet.script(*script) for _ in range(count)]


def echoing(t):
    return t.outputs[0] if t.turn else call("echo", value=t.prompt)


def test_answers_come_in_order_with_progress_and_the_items_are_its_children(fleet):
    prompts = items(fleet, 30, echoing)
    run = fleet.shop.reader.map(iter(prompts), tenant="acme", labels={"job": "j"}, concurrency=7)
    assert run.result(PATIENCE) == prompts == fleet.app.run(run.id).result() == asyncio.run(run.aresult())
    children = run.children()
    assert [child.info().prompt for child in children] == prompts
    assert {(child.tenant, fleet.doc(child).config.priority) for child in children} == {("acme", -10)}
    ended = [event for event in run.events() if event.type == "item_ended"]
    assert sorted(event.index for event in ended) == list(range(30))
    assert (ended[-1].done, ended[-1].total, ended[-1].usd) == (30, 30, pytest.approx(run.usage.usd))
    assert run.usage.turns == 60 and run.info().budget["turns"] == 1000 + 30 * 20
    assert "30 of 30 items done, 0 failed" in fleet.cli("show", run.id)
    assert fleet.shop.reader.map([]).result(PATIENCE) == []
    for misuse in (
        lambda: run.send("Hi"),
        run.fork,
        run.upgrade,
        lambda: fleet.shop.reader.start("Hi", id=run.id),
    ):
        with pytest.raises(Conflict, match="map"):
            misuse()


def test_one_item_goes_first_and_then_no_more_than_the_concurrency(fleet):
    seen, go = [], []

    def reply(t):
        seen.append(t.usage.get("cache_read_input_tokens", 0))
        return Reply("ok", hold=lambda: go)

    run = fleet.shop.reader.map(items(fleet, 9, reply), concurrency=4, system=unique() + " Be brief." * 2000)
    until(lambda: len(seen) == 4)
    assert run.info().items.started == 4 and seen[0] == 0 and all(seen[1:])
    go.append(True)
    assert run.result(PATIENCE) == ["ok"] * 9


def test_a_failure_stops_no_other_and_resume_retries_only_the_failed(fleet):
    mended = []
    prompts = items(fleet, 6)
    for broken in prompts[1::3]:
        fleet.scripts[broken] = lambda t: t.prompt if mended else REFUSED
    run = fleet.shop.reader.map(prompts, concurrency=1)
    with pytest.raises(RunFailed, match=r"2 of 6 items failed.*Item 1.*No\."):
        run.result(PATIENCE)
    found = run.result(return_exceptions=True)
    assert [type(one) for one in found] == [str, RunFailed, str] * 2 and found[5] == prompts[5]
    assert run.children()[4].id in fleet.cli("show", run.id)
    mended.append(True)
    run.resume()
    assert run.result(PATIENCE) == prompts
    assert [sum(r.prompt == p for r in list(fleet.claude.requests)) for p in prompts] == [1, 2, 1] * 2
    assert sorted(answer.index for answer in run.answers(ordered=False)) == list(range(6))


def test_answers_can_be_had_as_they_finish_and_a_person_decides_through_the_map(fleet):
    first, *rest = items(fleet, 1, call("gated", tag="x"), "Late.") + items(fleet, 3)
    run = fleet.shop.clerk.map([first, *rest])
    answers = run.answers(ordered=False)
    assert {answer.value for answer in itertools.islice(answers, 3)} == set(rest)
    reaches(run, "waiting")
    assert run.info().asks
    run.approve(pending(run)[0].id)
    assert [(answer.index, answer.value) for answer in answers] == [(0, "Late.")]


def test_the_budget_is_for_the_whole_and_the_agents_own_for_each(fleet):
    prompts = items(fleet, 12)
    run = fleet.shop.reader.map(prompts, budget=Budget(turns=5), concurrency=4)
    with pytest.raises(RunPaused, match="turns=5"):
        run.result(PATIENCE, return_exceptions=True)
    assert run.usage.turns == 5
    run.resume(Budget(turns=12))
    assert run.result(PATIENCE) == prompts

    run = fleet.shop.thrifty.map(items(fleet, 1, *[call("echo")] * 4, "Long.") + prompts, concurrency=1)
    spent, *others = run.result(PATIENCE, return_exceptions=True)
    assert "budget of one item, turns=3" in spent.reason and others == prompts
    run.resume()
    assert run.result(PATIENCE)[0] == "Long."


def test_the_same_id_finishes_a_submission_and_refuses_other_items(own):
    prompts, reader = [f"item {n}" for n in range(1100)], own.shop.reader
    own.claude.script = lambda t: t.prompt
    with pytest.raises(InvalidInput, match=r"Item 700: The prompt is empty.*first 500.*id='m'"):
        reader.map([*prompts[:700], " "], id="m")
    own.worker()
    run = own.app.run("m")
    until(lambda: "rest of its items" in (run.reason or ""))
    for other in (prompts[1:], prompts[:20], ["x", *prompts[1:]]):
        with pytest.raises(Conflict, match="other items"):
            reader.map(other, id="m")
    assert reader.map(prompts, id="m").result(PATIENCE) == prompts == reader.map(prompts, id="m").result()
    for other in (prompts[:1000], [*prompts, "more"], [*prompts[:-1], "x"]):
        with pytest.raises(Conflict, match="other items"):
            reader.map(other, id="m")
    assert len(own.claude.requests) == 1100


@pytest.mark.parametrize(
    ("prompts", "options"), [("text", {}), (None, {}), ([{"id": 1}], {}), (["a"], {"concurrency": 0})]
)
def test_bad_input_stores_nothing(fleet, prompts, options):
    with pytest.raises(InvalidInput):
        fleet.shop.reader.map(prompts, tenant=(tenant := unique()), **options)
    assert fleet.app.count(tenant=tenant) == 0


def test_a_map_is_cancelled_resumed_exported_imported_and_deleted_whole(own):
    own.worker()
    prompts = items(own, 2) + items(own, 6, call("gated", tag="x"), "Late.")
    run = own.shop.clerk.map(prompts, concurrency=3)
    pending(run, 3)
    saved = run.export()
    run.cancel()
    found = run.result(PATIENCE, return_exceptions=True)
    assert found[:2] == prompts[:2] and [type(one) for one in found[2:]] == [RunCancelled] * 6
    run.resume()
    for asked in pending(run, 3):  # The three that were cancelled go on from there.
        run.approve(asked.id)
    assert run.result(PATIENCE) == prompts[:2] + ["Late."] * 6
    with pytest.raises(Conflict, match="no failed item"):
        run.resume()
    run.delete()
    assert own.app.count() == 0 and not own.redis.client.keys("*items*") + own.redis.client.keys("*prompts*")
    run = own.app.import_run(saved)
    own.audit()
    run.resume()
    for _ in range(2):
        for asked in pending(run, 3):
            run.approve(asked.id)
    assert run.result(PATIENCE) == prompts[:2] + ["Late."] * 6


@pytest.mark.slow
def test_a_map_goes_through_kills_with_each_answer_once(own):
    own.claude.script, prompts = echoing, [f"item {n}" for n in range(600)]
    workers = own.add_workers(2)
    run = own.shop.reader.map(prompts)
    for done, worker in zip((50, 200), workers, strict=True):
        until(lambda done=done: run.info().items.done >= done)
        worker.kill()
        own.worker()
    assert [answer.value for answer in run.answers()] == prompts


def test_the_command_writes_typed_answers_and_errors_and_can_be_rejoined(fleet):
    go, good, bad = [], unique("=good "), unique("bad ")
    fleet.scripts[f"Rate {good} {{x}}"] = [Reply('{"title": "A", "score": 7}', hold=lambda: go)]
    fleet.scripts[f"Rate {bad} {{x}}"] = [REFUSED]
    (fleet.folder / "in.csv").write_text(
        f"\ufeffOur reviews;;\r\n\r\nId;Text;Score\r\n1;{good};-1\r\n;;\r\n2;{bad};\r\n"
    )
    command = ["map", "reporter", "in.csv", "-p", "Rate {text} {{x}}", "-o", "out.csv"]
    assert "no column 'txet'. It has {Id}, {Text}, {Score}" in fleet.cli(*command[:4], "{txet}", code=1)
    first = fleet.spawn(sys.executable, "-m", "celeriac", *command, env={"CELERIAC_APP": fleet.spec})
    first.wait_for(lambda: "Run map-" in first.log and fleet.claude.open_streams, "the first item")
    first.signal(signal.SIGINT)
    assert first.popen.wait(PATIENCE) == 130 and "--id map-" in first.log
    go.append(True)
    assert "1 of 2 items done, 1 failed" in fleet.cli(*command, code=1)
    header, one, two = csv.reader(
        (fleet.folder / "out.csv").read_text("utf-8-sig").splitlines(), delimiter=";"
    )
    assert header == ["Id", "Text", "Score", "title", "claude_score", "error"]
    assert one == ["1", f"'{good}", "-1", "A", "7", ""] and "No." in two[-1]
    assert sum(good in request.prompt for request in list(fleet.claude.requests)) == 1


def test_the_command_reads_json_lines_and_folders(own):
    own.worker()
    own.claude.script = lambda t: f"{t.messages[0]['content'][0]['type']} {t.prompt}"
    (own.folder / "in.jsonl").write_text('{"a": [1], "b": "x"}\n\n{"a": "two"}\n')
    assert list(
        map(json.loads, own.cli("map", "reader", "in.jsonl", "-p", "{a}", "--economy").splitlines())
    ) == [
        {"a": [1], "b": "x", "answer": "text [1]", "error": None},
        {"a": "two", "b": None, "answer": "text two", "error": None},
    ]
    (files := own.folder / "files").mkdir()
    for name, content in {"a.txt": b"Words", "b.png": png(4, 4), ".DS_Store": b"\0"}.items():
        (files / name).write_bytes(content)
    assert list(csv.reader(own.cli("map", "reader", "files", "-p", "See {file}").splitlines()))[1:] == [
        ["a.txt", "document See a.txt", ""],
        ["b.png", "image See b.png", ""],
    ]
    dear = ("map", "reader", "in.jsonl", "-p", "Dear {a}", "--usd")
    assert "usd=1e-05" in own.cli(*dear, "0.00001", code=3) and "text Dear two" in own.cli(*dear, "10")
    assert "would change" in own.cli("map", "reader", "files", "-o", "files/out.csv", code=2)


def prompts_of(tmp_path, content, text):
    (path := tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    template = Template(text)
    template.check(table := tables.open_table(path, template.fields))
    return list(template.prompts(table))


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b"\n2,c',
        "sep=;\r\nID; Text \r\n1;a, b\r\n2;c\r\n",
        "Text\t\nMade on Monday, by us, for you\t\n\nid\ttext\n1\ta, b\n\t\n2\tc\n",
        "text\na, b\n\nc\n",
        'text,,\n"a, b",,\nc,,\n',
        "id|text\r1|a, b\r2|c\r",
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, content):
    assert prompts_of(tmp_path, content, "{text}") == ["a, b", "c"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("id,text\n1,a, b\n", "Line 2.*3 cells"),
        ('id,text\n1,"a\n2,b\n', "Line 2.*quotes"),
        ("text,text\na,b\n", "2 columns named"),
        ("id,text\n1,\n", "Line 2.*empty"),
        ("text\ncafé\n".encode("cp1252"), "UTF-8"),
        ("", "empty"),
    ],
)
def test_a_file_that_is_ambiguous_is_refused(tmp_path, content, said):
    with pytest.raises(InvalidInput, match=said):
        prompts_of(tmp_path, content, "{text}")


@given(st.text(' \t\n=+-@1A(";,'))
def test_no_cell_can_become_a_formula(tmp_path, text):
    (path := tmp_path / "in.jsonl").write_text(json.dumps({text: text}))
    report.write(
        out := io.StringIO(newline=""), True, tables.open_table(path, []), [], [Answer(0, text, None, "")]
    )
    for cell in itertools.chain(*csv.reader(io.StringIO(out.getvalue(), newline=""))):
        assert not cell.lstrip().startswith(tuple("=+-@")) or cell[1:].replace(",", "").isdecimal()


def test_a_row_that_names_a_column_is_not_taken_for_the_header(tmp_path):
    rows = ["first", "We can call, text, or mail", "last"]
    for end in (2, 3):
        assert prompts_of(tmp_path, "\n".join(["text", *rows[:end]]), "{text}") == rows[:end]
        assert tables.open_table(tmp_path / "in.csv", ["text"]).separator == ","
