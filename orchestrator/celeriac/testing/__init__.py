"""A scripted Claude behind real HTTP, and a pytest fixture that runs an app against it."""

import importlib
from typing import TYPE_CHECKING

from celeriac.testing.script import EXPIRED as EXPIRED
from celeriac.testing.script import Error as Error
from celeriac.testing.script import Reply as Reply
from celeriac.testing.script import Transcript as Transcript
from celeriac.testing.script import batch as batch
from celeriac.testing.script import call as call

if TYPE_CHECKING:
    from celeriac.testing.harness import Harness as Harness
    from celeriac.testing.replays.replay import replay as replay
    from celeriac.testing.server import ScriptedClaude as ScriptedClaude
else:
    # pytest imports this package on every run of every project, so the heavy parts wait.
    def __getattr__(name):
        home = {"Harness": "harness", "ScriptedClaude": "server", "replay": "replays.replay"}.get(name)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
