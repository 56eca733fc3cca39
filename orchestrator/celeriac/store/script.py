"""The engine's Lua and ours, as one script, so that a step which spans a job and its run is atomic."""

from pathlib import Path

from celeriac.store import keys
from celeriac_workers.engine.script import Script

SCRIPT = Script([Path(__file__).parent], [keys])
