"""Telling a notebook cell that is run again from a name that is given twice."""

import sys
from types import CodeType
from typing import Any, NamedTuple


class Site(NamedTuple):
    """Where in the user's code something is defined."""

    names: dict[str, Any]
    code: CodeType

    def repeats(self, earlier: "Site | None") -> bool:
        if earlier is None or earlier.names is not self.names or earlier.code is self.code:
            return False
        return self.code.co_name == earlier.code.co_name == "<module>"


def caller() -> Site:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "celeriac":
        frame = frame.f_back
    return Site(frame.f_globals, frame.f_code)
