"""An app's tools by name, with those of servers that must be asked first."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from celeriac_workers.errors import DefinitionError
from celeriac_workers.loops import start_thread
from celeriac_workers.telemetry import log
from celeriac_workers.tools.tool import Tool


@runtime_checkable
class ToolSource(Protocol):
    queue: str | None
    per: str | None

    def list_tools(self) -> list[Tool]: ...


class Toolbox:
    def __init__(self, reserved: frozenset[str]) -> None:
        self.tools: dict[str, Tool] = {}
        self.sources: dict[ToolSource, list[Tool] | None] = {}
        self._reserved = reserved
        self._origins: list[tuple[object, Tool]] = []
        self._listing = threading.RLock()

    def add(self, tool: Tool, origin: object = None) -> Tool:
        self.check_free(tool.name)
        self.tools[tool.name] = tool
        self._origins.append((origin, tool))
        return tool

    def replace(self, new: Tool, origin: object) -> Tool:
        """In place, so that agents which have the tool get the new code too."""
        tool = self.tools[new.name]
        tool.__class__, tool.__dict__ = type(new), new.__dict__
        self._origins.append((origin, tool))
        return tool

    def check_free(self, name: str) -> None:
        if name in self.tools or name in self._reserved:
            owner = "another tool" if name in self.tools else "a built-in tool"
            raise DefinitionError(f"The name '{name}' is taken by {owner}. Choose another with name=.")

    def made_from(self, origin: object) -> Tool | None:
        return next((tool for known, tool in reversed(self._origins) if known == origin), None)

    def of_source(self, source: ToolSource) -> list[Tool]:
        """Blocks the first time, while the source is asked."""
        with self._listing:
            tools = self.sources.get(source)
            if tools is None:
                tools = source.list_tools()
                for tool in tools:
                    self.check_free(tool.name)
                self.sources[source] = [self.add(tool) for tool in tools]
            return tools

    def checker(self, entries: Sequence[object]) -> Callable[[str], bool]:
        """Whether a name is among these tools and sources. One that has not been asked yet may have any."""
        names = {entry.name for entry in entries if isinstance(entry, Tool)}
        sources = [source for source in self.sources if any(entry is source for entry in entries)]

        def is_among(name: str) -> bool:
            if name in names:
                return True
            listed = [self.sources[source] for source in sources]
            return any(
                name not in self.tools if tools is None else self.tools.get(name) in tools for tools in listed
            )

        return is_among

    def find(self, name: str) -> Tool | None:
        """Never blocks. A miss makes sources list their tools, so a later look may succeed."""
        tool = self.tools.get(name)
        if tool is None and None in self.sources.values():
            start_thread(lambda: self.list_sources(wait=False), "celeriac-list-tools")
        return tool

    def list_sources(self, wait: bool = True) -> None:
        if self._listing.acquire(blocking=wait):
            for source in list(self.sources):
                try:
                    self.of_source(source)
                except Exception as error:
                    log.warning("%s", error)
            self._listing.release()
