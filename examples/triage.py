"""Incident triage over the git repository in TRIAGE_REPO. See README.md."""

import os
import subprocess
import sys

from celeriac import Celeriac, sleep

REPO = os.path.abspath(os.environ.get("TRIAGE_REPO", "."))
app = Celeriac("triage")

git = app.mcp(
    [sys.executable, "-m", "mcp_server_git", "--repository", REPO], only=["git_log", "git_show"], trusted=True
)


@app.tool(read_only=True, timeout=600)
def health_check() -> dict[str, object]:
    """Run the repository's `make check`."""
    done = subprocess.run(["make", "check"], cwd=REPO, capture_output=True, text=True)
    return {"healthy": done.returncode == 0, "output": done.stdout + done.stderr}


reviewer = app.agent(
    "reviewer",
    description="Reads one commit and says whether it could cause a symptom. Give it both.",
    tools=[git],
    system=f"Read the commit in {REPO}. Answer in two sentences.",
    model="claude-sonnet-5-6",
)

lead = app.agent(
    "lead",
    tools=[git, reviewer, health_check, sleep],
    system=f"Triage an incident in {REPO}. Have each recent commit reviewed, all in one batch. Name the "
    "likely cause, sleep while people act on it, then run the health check again.",
)
