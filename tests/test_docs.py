"""Every snippet of the manual runs, or at least parses, and every link leads somewhere."""

import contextlib
import json
import re
import shlex
import sqlite3
import subprocess
import sys
import types

import click
import pytest
import yaml
from celery.bin.worker import worker as celery_worker

from celeriac import Celeriac
from celeriac.cli import main
from celeriac.testing import batch, call
from celeriac.testing.script import pick
from celeriac_workers.loops import engine_loop
from support.fleet import PATIENCE, until
from support.servers import ROOT
from support.values import png

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = ["README.md", "docs/migrating.md"]
NOTEBOOKS = ["docs/tools.md", "docs/runs.md", "docs/integrations.md", "docs/claude.md"]
NOTEBOOKS += ["docs/tenants.md", "docs/hooks.md", "docs/bulk.md", "docs/programs.md", "docs/history.md"]
TESTS = ["docs/testing.md"]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def test_every_page_with_python_is_run_below():
    assert {str(page.relative_to(ROOT)) for page in PAGES if snippets(page, "python")} == {
        *PROGRAMS,
        *NOTEBOOKS,
        *TESTS,
    }


@pytest.mark.parametrize(
    ("page", "made", "said"),
    [
        (PROGRAMS[0], call("search", query="leave"), "The rules on leave"),
        (PROGRAMS[1], call("set_reminder", content="Taxes", timestamp="2028-01-01"), "Reminder for u1"),
    ],
)
def test_a_whole_program_runs_with_no_url(own, page, made, said):
    own.claude.script = [batch(made), lambda t: str(t.outputs)]
    [program] = snippets(page, "python")
    (own.folder / "myapp.py").write_text(program)
    process = own.spawn(sys.executable, "myapp.py", env={"CELERIAC_URL": None})
    assert process.popen.wait(PATIENCE) == 0 and said in process.log


@pytest.fixture
def follow(celeriac_harness, tmp_path, monkeypatch):
    """Run a page's snippets in order, as a reader would, with its `app` served."""

    def run_page(page, scripts):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
        for number, snippet in enumerate(snippets(page, "python")):
            exec(snippet, vars(module))
            if number == 0:
                assert isinstance(module.app, Celeriac)
                module.harness = celeriac_harness(module.app, lambda t: pick(scripts[t.prompt], t))
        return module

    return run_page


def test_the_page_on_tools(follow, tmp_path):
    plain, swept = (
        call("batch_tool", **json.loads(snippet)) for snippet in snippets("docs/tools.md", "json")
    )
    page = follow("docs/tools.md", {"Go.": [[plain, call("list_files"), call("chart")], swept, "Done."]})
    (tmp_path / "sales.png").write_bytes(png(4, 4))
    page.app.tool(lambda: {"files": ["a.py"]}, name="list_files")
    page.app.tool(lambda path: f"checked {path}", name="check_file")
    agent = page.app.agent("all", tools=[page.invoices, page.credit, page.chart, "list_files", "check_file"])
    run = agent.start("Go.", context={"customer": "c1"})
    run.result(PATIENCE)
    invoices, *others = (made.output or made.error for made in run.calls())
    assert invoices in ([{"customer": "c1", "day": "2027-01-01"}], "That day is in the future.")
    assert others[2] == {"total": 1200, "picture": "[image: attachment 1]"}
    assert others[3:] == ["Credited 5 to a1", "Credited 5 to a2", "checked a.py"]


def test_the_page_on_runs(follow, capsys):
    scripts = {
        "Refund order 7.": [call("refund", order=7), "Refunded.", "On Monday."],
        "Wait a moment, then report.": [call("sleep", seconds=0), "All is well."],
        "The lamp arrived broken.": ['{"refund": true, "reason": "Broken."}'],
        "Sign.": [call("request_signature"), "Signed."],
    }
    page = follow("docs/runs.md", scripts)
    run = page.app.agent("signer", tools=[page.request_signature]).start("Sign.")
    page.on_webhook(run.id, page.harness.pending(run)[0].id)
    assert (run.result(PATIENCE), run.calls()[0].output) == ("Signed.", {"signed": True})
    assert re.search(r"Refunded\. 0\.0\d+\nOn Monday\.\nAll is well\.", capsys.readouterr().out)


def test_the_page_on_tenants(follow, capsys):
    page = follow("docs/tenants.md", {"My orders?": [call("orders"), lambda t: t.results[0][0]]})
    assert re.fullmatch(r"acme-1\n\S+ desk \d+ 0\.\d+\n", capsys.readouterr().out) and page.app.count() == 0


def test_the_page_on_hooks(follow):
    asked = [call("query", sql=sql) for sql in ("select 'a'", "select 'a@b'", "DROP table t")]
    run = follow("docs/hooks.md", {"Go.": [batch(*asked), "Done."]}).analyst.start("Go.")
    run.result(PATIENCE)
    outcomes = [made.output or made.error for made in run.calls()]
    assert outcomes == [[["a"]], "[It held an address.]", "That is not allowed."]


def test_the_page_on_integrations(follow, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(sys.exec_prefix) + "/bin", prepend=":")
    scripts = {"How many lamps are left?": [call("stock_level", sku="lamp"), "Three."], "Go.": ["Done."]}
    page = follow("docs/integrations.md", scripts)
    assert "call_ended\ntext\nreply\nstatus\nThree." in capsys.readouterr().out
    for agent, tool in ((page.historian, "git_log"), (page.researcher, "web_search")):
        agent.start("Go.").result(PATIENCE)
        assert tool in [offered["name"] for offered in page.harness.claude.requests[-1].body["tools"]]


def test_the_page_on_claude(follow):
    page = follow(
        "docs/claude.md", {"Go.": [[call("bash", command="ls"), call("stock", sku="lamp")], "Done."]}
    )
    run = page.admin.start("Go.")
    run.approve(page.harness.pending(run)[0].id)
    run.result(PATIENCE)
    assert [made.output for made in run.calls()] == ["Pretended to run ls", 3]


def test_the_page_on_bulk_jobs(follow, capsys):
    follow("docs/bulk.md", {"Lovely.": ["Yes"], "It broke.": ["No"], "Fine, I suppose.": ["Hardly"]})
    first, *as_they_end, last = capsys.readouterr().out.splitlines()
    assert (first, sorted(as_they_end), last) == ("['Yes', 'No']", ["0 Yes", "1 No"], "Hardly")


def test_the_page_on_programs(follow):
    [code] = snippets("docs/programs.md", "text")
    page = follow("docs/programs.md", {"Go.": [call("run_code", code=code), lambda t: str(t.results[0])]})
    run = page.desk.start("Go.")
    for asked in page.harness.pending(run):
        run.approve(asked.id)
    assert run.result(PATIENCE) == "['Refunded', 'Refunded']"


def test_the_page_on_history(follow):
    run = follow("docs/history.md", {"Hi.": ["Hello."]}).desk.start("Hi.", tenant="acme")
    assert run.result(PATIENCE) == "Hello."
    until(lambda: not engine_loop.wait(run._store.copies.lag()).runs)
    with contextlib.closing(sqlite3.connect(run._home.history.url.removeprefix("sqlite:///"))) as database:
        found = database.execute(*snippets("docs/history.md", "sql")).fetchall()
    assert found == [("acme", 1, pytest.approx(run.usage.usd))]


def test_the_page_on_testing(tmp_path):
    (tmp_path / "test_mine.py").write_text("".join(snippets("docs/testing.md", "python")))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "3 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_parse_and_links_lead_somewhere(page):
    for snippet in snippets(page, "sh"):
        subprocess.run(["bash", "-n"], input=snippet, text=True, check=True)
        for line in re.findall(r"^celeriac (.*?)&?$", snippet, re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            command = main.commands[name]
            flags = (
                command.make_parser(click.Context(command, **command.context_settings))
                .parse_args(arguments)[0]
                .get("flags")
            )
            if name == "worker" and isinstance(flags, tuple):
                celery_worker.make_parser(click.Context(celery_worker)).parse_args(list(flags))
        for target in re.findall(r"\bmake (\w+)", snippet):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for snippet in snippets(page, "yaml"):
        assert (
            yaml.safe_load(snippet)["services"].keys()
            <= yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].keys()
        )
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
