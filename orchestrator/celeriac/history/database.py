"""One app's rows. Every method blocks.

A family has a version, which only grows. A writer first raises that, and leaves the family alone if it
cannot. So a late copy can neither replace a newer one nor bring back what was deleted.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql
from sqlalchemy import Connection
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError, SQLAlchemyError

from celeriac.errors import ConfigError, DefinitionError, HistoryUnavailable
from celeriac.history import tables
from celeriac.history.tables import exports, labels, runs, versions
from celeriac.store import export_format
from celeriac.store.export_format import ExportedRun
from celeriac.store.listing import Filter
from celeriac.store.schema import RunDoc, read_run
from celeriac_workers.text import digest, shorten

_EPOCH = datetime.fromtimestamp(0, UTC)
_IDS_AT_ONCE, _LINES_AT_ONCE = 5000, 100
_DELETIONS_KEPT = 30 * 86_400_000
_CREATING = 0x63656C65  # A lock of PostgreSQL's.
_read_line = msgspec.json.Decoder(ExportedRun).decode


def check_url(url: str) -> None:
    try:
        parsed = sql.make_url(url)
        parsed.get_dialect().import_dbapi()
    except (ArgumentError, ValueError):
        raise DefinitionError(
            "history= takes a SQLAlchemy URL, as in postgresql+psycopg://user@host/name or sqlite:///runs.db."
        ) from None
    except ImportError as error:
        raise DefinitionError(
            f"history= needs the driver {error.name}. Install it, or name another in the URL."
        ) from None
    if parsed.get_backend_name() == "sqlite" and (parsed.database or ":memory:") == ":memory:":
        raise DefinitionError("history= in memory would lose the runs. Name a file, as in sqlite:///runs.db.")


def _moment(microseconds: float) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


class Listed(NamedTuple):
    id: str
    root: str


class Database:
    def __init__(self, url: str, app: str) -> None:
        parsed = sql.make_url(url)
        # Or else a host that has gone silent would hold a caller for minutes.
        waits = (
            {"connect_timeout": 5, "tcp_user_timeout": 15_000}
            if "psycopg" in parsed.get_driver_name()
            else {}
        )
        waits = {name: value for name, value in waits.items() if name not in parsed.query}
        self.engine = sql.create_engine(parsed, pool_pre_ping=True, hide_parameters=True, connect_args=waits)
        self.address, self._app, self._is_ready = parsed.set(query={}).render_as_string(), app, False

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            if not self._is_ready:
                self._prepare()
            with self.engine.begin() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
            failure = Rejected if isinstance(error, IntegrityError) else HistoryUnavailable
            raise failure(
                f"The history at {self.address} failed: {shorten(cause, 300)}. Try again once it is back."
            ) from None

    def _prepare(self) -> None:
        with self.engine.begin() as connection:
            if not sql.inspect(connection).has_table(tables.schema.name):
                if connection.dialect.name == "postgresql":
                    connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_CREATING)))
                elif connection.dialect.name == "sqlite":
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                tables.metadata.create_all(connection)
            version = connection.scalar(sql.select(sql.func.max(tables.schema.c.version)))
            if version is None:
                connection.execute(tables.schema.insert().values(version=tables.VERSION))
            elif version > tables.VERSION:
                raise ConfigError(
                    f"The history at {self.address} has version {version}. Upgrade Celeriac to use it."
                )
        self._is_ready = True

    def ping(self) -> None:
        with self._transaction() as connection:
            connection.execute(sql.select(tables.schema))

    def _raise_version(
        self, connection: Connection, roots: Iterable[str], version: int, deleted: bool
    ) -> list[str]:
        """Returns the families that are ours to write, which are then empty."""
        by_key = {digest(root): root for root in roots}
        these = (versions.c.app == self._app, versions.c.key.in_(by_key))
        connection.execute(
            versions.update()
            .where(*these, versions.c.version < version)
            .values(version=version, deleted=deleted)
        )
        known = dict(connection.execute(sql.select(versions.c.key, versions.c.version).where(*these)).all())
        if new := [
            {"app": self._app, "key": key, "version": version, "deleted": deleted}
            for key in by_key
            if key not in known
        ]:
            connection.execute(versions.insert(), new)
        if replaced := [by_key[key] for key, found in known.items() if found == version]:
            family = (runs.c.app == self._app, runs.c.root_id.in_(replaced))
            ids = sql.select(runs.c.id).where(*family)
            connection.execute(labels.delete().where(labels.c.app == self._app, labels.c.run_id.in_(ids)))
            connection.execute(runs.delete().where(*family))
            connection.execute(
                exports.delete().where(exports.c.app == self._app, exports.c.root_id.in_(replaced))
            )
        return [root for key, root in by_key.items() if known.get(key, version) == version]

    def write(
        self, ended: Mapping[str, int], version: int, families: Iterable[list[ExportedRun]]
    ) -> list[str]:
        """`ended` has each root's time. Returns the roots that were committed."""
        with self._transaction() as connection:
            ours = set(self._raise_version(connection, ended, version, deleted=False))
            root_of, position = {root: root for root in ended}, 0
            for some in families:
                rows: dict[sql.Table, list[dict[str, Any]]] = {runs: [], exports: [], labels: []}
                for run in some:
                    root = root_of.setdefault(run.run.id, root_of.get(run.run.parent or "", ""))
                    position += 1
                    for table, row in (
                        _rows(run, root, position, ended.get(run.run.id)) if root in ours else ()
                    ):
                        rows[table].append(row | {"app": self._app})
                for table in filter(rows.get, rows):
                    connection.execute(table.insert(), rows[table])
        return list(ours)

    def delete(self, roots: list[str], version: int) -> None:
        old = (
            versions.c.app == self._app,
            versions.c.deleted,
            versions.c.version < version - _DELETIONS_KEPT,
        )
        while True:  # It is rejected if a first copy was committed meanwhile.
            with contextlib.suppress(Rejected), self._transaction() as connection:
                self._raise_version(connection, roots, version, deleted=True)
                connection.execute(versions.delete().where(*old))
                return

    def root_of(self, run_id: str) -> str:
        """Empty if there is no such run."""
        query = sql.select(runs.c.root_id).where(runs.c.app == self._app, runs.c.id == run_id)
        with self._transaction() as connection:
            return str(connection.scalar(query) or "")

    def version(self, root: str) -> int:
        """Zero if it is deleted, or was never here."""
        found = (versions.c.app == self._app, versions.c.key == digest(root), ~versions.c.deleted)
        with self._transaction() as connection:
            return int(connection.scalar(sql.select(versions.c.version).where(*found)) or 0)

    def lines(self, root: str, after: int) -> tuple[list[ExportedRun], int | None]:
        """The next few of a family, and the position to go on from."""
        query = sql.select(exports.c.position, exports.c.format, exports.c.line)
        query = query.where(exports.c.app == self._app, exports.c.root_id == root, exports.c.position > after)
        with self._transaction() as connection:
            found = connection.execute(query.order_by(exports.c.position).limit(_LINES_AT_ONCE)).all()
        if any(row.format > export_format.VERSION for row in found):
            raise ConfigError(f"Run {root} is in a newer format. Upgrade Celeriac to open it.")
        more = found[-1].position if len(found) == _LINES_AT_ONCE else None
        return [_read_line(zlib.decompress(row.line)) for row in found], more

    def _where(self, wanted: Filter) -> list[Any]:
        equal = {
            "app": self._app,
            "agent": wanted.agent,
            "status": wanted.status and str(wanted.status),
            "tenant": wanted.tenant,
        }
        found = [runs.c[name] == value for name, value in equal.items() if value]
        for name, value in wanted.labels.items():
            having = (labels.c.app == self._app, labels.c.name == name, labels.c.value == value)
            found.append(runs.c.id.in_(sql.select(labels.c.run_id).where(*having)))
        if wanted.id_prefix:
            found.append(runs.c.id.between(wanted.id_prefix, wanted.id_prefix + "\U0010ffff"))
        return found + [runs.c.started_at >= _moment(wanted.since * 1e6)] * bool(wanted.since)

    def newest(self, wanted: Filter, limit: int) -> list[Listed]:
        query = sql.select(runs.c.id, runs.c.root_id).where(*self._where(wanted))
        with self._transaction() as connection:
            found = connection.execute(
                query.order_by(runs.c.started_at.desc(), runs.c.id.desc()).limit(limit)
            )
            return [Listed(*row) for row in found]

    def facts(self, ids: Sequence[str]) -> list[RunDoc]:
        query = sql.select(exports.c.facts).where(exports.c.app == self._app)
        with self._transaction() as connection:
            found = (connection.scalars(query.where(exports.c.run_id.in_(some))) for some in _parts(ids))
            return [read_run(facts) for some in found for facts in some]

    def count(self, wanted: Filter, without_roots: Sequence[str]) -> int:
        query = sql.select(sql.func.count()).select_from(runs).where(*self._where(wanted))
        with self._transaction() as connection:
            left_out = (
                connection.scalar(query.where(runs.c.root_id.in_(some))) or 0
                for some in _parts(without_roots)
            )
            return (connection.scalar(query) or 0) - sum(left_out)

    def roots(self, wanted: Filter, ended_by: int | None, skip: int, limit: int) -> list[str]:
        """The oldest first. `ended_by` is in milliseconds."""
        query = sql.select(runs.c.id).where(*self._where(wanted), runs.c.parent_id.is_(None))
        query = query.where(runs.c.ended_at <= _moment(ended_by * 1000)) if ended_by is not None else query
        with self._transaction() as connection:
            return list(
                connection.scalars(query.order_by(runs.c.ended_at, runs.c.id).offset(skip).limit(limit))
            )

    def known(self, ids: Sequence[str]) -> list[str]:
        query = sql.select(runs.c.id).where(runs.c.app == self._app)
        with self._transaction() as connection:
            return [
                found
                for some in _parts(ids)
                for found in connection.scalars(query.where(runs.c.id.in_(some)))
            ]


class Rejected(HistoryUnavailable):
    """The database is there, and will not take these rows."""


def _parts(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[at : at + _IDS_AT_ONCE] for at in range(0, len(ids), _IDS_AT_ONCE))


def _rows(
    run: ExportedRun, root: str, position: int, ended: int | None
) -> Iterator[tuple[sql.Table, dict[str, Any]]]:
    facts = run.run
    plain = {name: getattr(facts, name) for name in ("id", "agent", "tenant", "labels")}
    plain |= {name: getattr(facts.usage, name) for name in (*tables.COUNTS, "usd")}
    plain |= {"started_at": _moment(int(facts.order)), "ended_at": _moment((ended or facts.updated) * 1000)}
    yield (
        runs,
        plain
        | {
            "root_id": root,
            "parent_id": facts.parent,
            "status": str(facts.status),
            "model": facts.config.model,
        },
    )
    place = {"root_id": root, "position": position, "run_id": facts.id, "format": export_format.VERSION}
    yield (
        exports,
        place | {"facts": msgspec.json.encode(run.doc()), "line": zlib.compress(msgspec.json.encode(run))},
    )
    yield from (
        (labels, {"run_id": facts.id, "name": name, "value": value}) for name, value in facts.labels.items()
    )
