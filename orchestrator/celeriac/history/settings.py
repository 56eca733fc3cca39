"""What an app says of its history."""

import importlib.util
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from celeriac.errors import DefinitionError
from celeriac_workers.loops import PerProcess

if TYPE_CHECKING:
    from celeriac.history.database import Database

JOB = "celeriac.history"


@dataclass
class History:
    app: str
    url: str
    after: float
    retention: float | None

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("sqlalchemy"):
            raise DefinitionError("history= needs SQLAlchemy. Install Celeriac with the extra `history`.")
        from celeriac.history.database import check_url

        check_url(self.url)

    def __repr__(self) -> str:
        return f"<History of {self.app}>"  # The URL may hold a password.

    @cached_property
    def database(self) -> "PerProcess[Database]":
        from celeriac.history.database import Database

        return PerProcess(lambda: Database(self.url, self.app))
