"""The Lua script: its assembly from files, and the way back from its lines to theirs."""

import bisect
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from celeriac_workers.engine import keys
from celeriac_workers.engine.keys import Key

ENGINE_LUA = Path(__file__).parent / "lua"


class Script:
    """The engine's files, with the folders and the keys of the layer above. Each file is a module."""

    def __init__(self, folders: Iterable[Path], key_lists: Iterable[ModuleType]) -> None:
        self.keys = {
            key.name: key
            for module in (keys, *key_lists)
            for key in vars(module).values()
            if type(key) is Key
        }
        self.paths = {
            path.stem: path for folder in (ENGINE_LUA, *folders) for path in sorted(folder.rglob("*.lua"))
        }
        self.assemble({name: path.read_text(encoding="utf-8") for name, path in self.paths.items()})

    def assemble(self, files: dict[str, str]) -> None:
        self.files = files
        types = ", ".join(f"{key.name} = '{key.type}'" for key in self.keys.values())
        parts = ["local sources = {}"]
        self._first_lines: dict[int, str] = {}
        line = 3  # After the line of flags.
        for name, text in (
            files | {"key_types": f"local key_types = ... key_types.of = {{{types}}}\n"}
        ).items():
            self._first_lines[line] = name
            parts.append(f"function sources.{name}({'...' if name == 'main' else 'require, ...'}) {text}end")
            line += text.count("\n") + 1
        body = "\n".join([*parts, "return sources.main(sources)"])
        # Work under way goes on when Redis is full. Only ops that bring new work are refused.
        self.sources = {False: f"#!lua flags=allow-oom\n{body}", True: f"#!lua\n{body}"}
        self.digests = {new: hashlib.sha1(text.encode()).hexdigest() for new, text in self.sources.items()}

    def explain(self, error: str) -> str:
        """A Lua error and its callers, with each line of the script named by its file."""
        starts = list(self._first_lines)

        def place(found: re.Match[str]) -> str:
            first = starts[bisect.bisect(starts, int(found[1])) - 1]
            return f"{self._first_lines[first]}.lua:{int(found[1]) - first + 1}"

        problem, *callers = re.sub(r"user_script:(\d+)", place, error).split("\n")
        return f"{problem} (in {', from '.join(c for c in callers if not c.startswith('main.'))})"
