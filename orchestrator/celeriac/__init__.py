"""Durable Claude agents on Celery."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celeriac.agent import Agent as Agent
    from celeriac.app import Celeriac as Celeriac
    from celeriac.builtins.sleep import sleep as sleep
    from celeriac.claude.prices import Price as Price
    from celeriac.errors import CeleriacError as CeleriacError
    from celeriac.errors import ConfigError as ConfigError
    from celeriac.errors import Conflict as Conflict
    from celeriac.errors import DefinitionError as DefinitionError
    from celeriac.errors import HistoryUnavailable as HistoryUnavailable
    from celeriac.errors import InvalidInput as InvalidInput
    from celeriac.errors import NotFound as NotFound
    from celeriac.errors import RedisFull as RedisFull
    from celeriac.errors import RedisUnavailable as RedisUnavailable
    from celeriac.errors import RunCancelled as RunCancelled
    from celeriac.errors import RunFailed as RunFailed
    from celeriac.errors import RunPaused as RunPaused
    from celeriac.errors import RunStopped as RunStopped
    from celeriac.maps.map import Answer as Answer
    from celeriac.maps.map import Map as Map
    from celeriac.programs.tool import run_code as run_code
    from celeriac.runs.run import Run as Run
    from celeriac.store.budgets import Budget as Budget
    from celeriac.store.records import Call as Call
    from celeriac.store.records import Status as Status
    from celeriac.store.records import Usage as Usage
    from celeriac.turn.hooks import TurnHook as TurnHook
    from celeriac_workers.telemetry import LogIds as LogIds
    from celeriac_workers.tools.call import ToolError as ToolError
    from celeriac_workers.tools.context import Context as Context
    from celeriac_workers.tools.hooks import CallHook as CallHook
    from celeriac_workers.tools.media import File as File
else:
    # Names load on first use, so that the command line and the pytest plugin start at once.
    _HOMES = {
        "celeriac.agent": "Agent",
        "celeriac.app": "Celeriac",
        "celeriac.builtins.sleep": "sleep",
        "celeriac.claude.prices": "Price",
        "celeriac.errors": "CeleriacError ConfigError Conflict DefinitionError InvalidInput NotFound "
        "HistoryUnavailable RedisFull RedisUnavailable RunCancelled RunFailed RunPaused RunStopped",
        "celeriac.programs.tool": "run_code",
        "celeriac.maps.map": "Answer Map",
        "celeriac.store.budgets": "Budget",
        "celeriac.store.records": "Call Status Usage",
        "celeriac.runs.run": "Run",
        "celeriac.turn.hooks": "TurnHook",
        "celeriac_workers.tools.hooks": "CallHook",
        "celeriac_workers.telemetry": "LogIds",
        "celeriac_workers.tools.call": "ToolError",
        "celeriac_workers.tools.context": "Context",
        "celeriac_workers.tools.media": "File",
    }
    _HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
    __all__ = sorted(_HOME_OF)

    def __getattr__(name):
        if name not in _HOME_OF:
            raise AttributeError(f"module 'celeriac' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOME_OF[name]), name)
