"""What the scripted model says in the demo. `python -m celeriac.demo.script HOST PORT` serves it."""

import sys
import threading

from celeriac.testing.script import Reply, Script, Transcript, batch, call
from celeriac.testing.server import ScriptedClaude

PROMPT = 'Set two reminders for next January 1 at 9:00: "Taxes due" and "Doctors appointment".'


def _set_both(transcript: Transcript) -> Reply:
    when = f"{int(transcript.results[0][:4]) + 1}-01-01T09:00:00"
    calls = [
        call("set_reminder", content=text, timestamp=when) for text in ("Taxes due", "Doctors appointment")
    ]
    return Reply(["I'll set both at once.", batch(*calls)], seconds=0.3)


SCRIPT: Script = [
    Reply(["First I need today's date.", call("get_current_datetime")], seconds=0.2),
    _set_both,
    lambda transcript: Reply("\n".join(transcript.outputs), seconds=0.2),
]

if __name__ == "__main__":
    with ScriptedClaude(SCRIPT, host=sys.argv[1], port=int(sys.argv[2])):
        threading.Event().wait()
