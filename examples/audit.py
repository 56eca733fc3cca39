"""A nightly audit of a source tree. See README.md."""

import ast
import os
import sysconfig
from pathlib import Path

from celery.schedules import crontab
from pydantic import BaseModel

from celeriac import Budget, Celeriac, ToolError, run_code

TREE = Path(os.environ.get("AUDIT_TREE") or sysconfig.get_path("stdlib")).resolve()
app = Celeriac("audit")


class Finding(BaseModel):
    path: str
    problem: str


class Report(BaseModel):
    files_checked: int
    worst: list[Finding]


@app.tool(read_only=True)
def list_files() -> dict[str, list[str]]:
    """Every Python file of the tree."""
    paths = (path.relative_to(TREE) for path in TREE.rglob("*.py"))
    return {"files": sorted(str(path) for path in paths if "site-packages" not in path.parts)}


@app.tool(read_only=True, queue="cpu", timeout=60)
def check_file(path: str) -> list[str]:
    """Parse one file, and list its bare `except:` clauses and its calls of eval and exec."""
    if not (file := (TREE / path).resolve()).is_relative_to(TREE):
        raise ToolError("That path is outside the tree.")
    problems = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.ExceptHandler(type=None):
                problems.append(f"except:{node.lineno}")
            case ast.Call(func=ast.Name(id="eval" | "exec" as name)):
                problems.append(f"{name}:{node.lineno}")
    return problems


auditor = app.agent(
    "auditor",
    tools=[list_files, check_file, run_code],
    system="Check every file in one program, and report the five with the most problems.",
    output=Report,
    budget=Budget(usd=5),
)

app.celery.add_periodic_task(crontab(hour=2, minute=0), auditor.s("Audit the tree."), name="nightly")
