"""The public API under mypy and pyright."""

import re
import subprocess
import sys

import pytest

from support.servers import ROOT

USES = """
from typing import assert_type
from pydantic import BaseModel
from celeriac import Celeriac

class Verdict(BaseModel):
    fine: bool

app = Celeriac()
run = app.agent("a", system="Be kind.", max_tokens=100).start("Go.")
assert_type(run.result(), str)
assert_type(app.agent("b", output=list[Verdict]).start("Go.").result(), list[Verdict])
for event in run.events():
    if event.type == "text":
        assert_type(event.text, str)
    elif event.type == "call_waiting":
        print(event.text)  # wrong
app.agent("c", tols=[])  # wrong
app.agent("d", system=5)  # wrong
app.tool(print, readonly=True)  # wrong
print(app.agents)  # wrong
"""
COMMANDS = {
    "mypy": [
        "mypy",
        "--check-untyped-defs",
        "--follow-untyped-imports",
        "--cache-dir",
        ROOT / ".mypy_cache" / "uses",
    ],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", COMMANDS)
@pytest.mark.slow
def test_slips_fail_and_the_manuals_snippets_pass(checker, tmp_path):
    (tmp_path / "uses.py").write_text(USES)
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        snippets = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        (tmp_path / f"page_{page.stem}.py").write_text("\n".join(snippets))
    command = [sys.executable, "-m", *COMMANDS[checker], "."]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {(name, int(line)) for name, line in re.findall(r"(\w+)\.py:(\d+)(?::\d+ -|:) error", said)}
    assert found == {("uses", at) for at, line in enumerate(USES.splitlines(), 1) if "# wrong" in line}, said
