"""The tables. docs/history.md describes those that are for users to query."""

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, DateTime, Double, Index, Integer, Table, Text

VERSION = 1
metadata = sql.MetaData()
# In byte order, as Redis has them.
_Id = sql.String(200).with_variant(sql.String(200, collation="C"), "postgresql")
_Name = sql.String(64)
COUNTS = ("turns", "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")

schema = Table("celeriac_schema", metadata, Column("version", Integer, primary_key=True, autoincrement=False))

runs = Table(
    "celeriac_runs",
    metadata,
    Column("app", _Name, primary_key=True),
    Column("id", _Id, primary_key=True),
    Column("root_id", _Id, nullable=False),
    Column("parent_id", _Id),
    Column("agent", _Name, nullable=False),
    Column("model", Text),
    Column("tenant", _Id),
    Column("labels", sql.JSON, nullable=False),
    Column("status", _Name, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("ended_at", DateTime(timezone=True), nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in COUNTS),
    Column("usd", Double, nullable=False),
    Index("celeriac_runs_by_start", "app", "started_at"),
    Index("celeriac_runs_by_end", "app", "ended_at"),
    Index("celeriac_runs_by_root", "app", "root_id"),
    *(Index(f"celeriac_runs_by_{name}", "app", name, "started_at") for name in ("tenant", "agent", "status")),
)

labels = Table(
    "celeriac_labels",
    metadata,
    Column("app", _Name, primary_key=True),
    Column("run_id", _Id, primary_key=True),
    Column("name", _Id, primary_key=True),
    Column("value", _Id, nullable=False),
    Index("celeriac_labels_by_value", "app", "name", "value"),
)

exports = Table(
    "celeriac_exports",
    metadata,
    Column("app", _Name, primary_key=True),
    Column("root_id", _Id, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False, comment="Parents come first."),
    Column("run_id", _Id, nullable=False),
    Column("format", Integer, nullable=False),
    Column("facts", sql.LargeBinary, nullable=False, comment="What a list shows."),
    Column("line", sql.LargeBinary, nullable=False, comment="The run's line of an export, in zlib."),
    Index("celeriac_exports_by_run", "app", "run_id"),
)

versions = Table(
    "celeriac_versions",
    metadata,
    Column("app", _Name, primary_key=True),
    Column("key", _Name, primary_key=True, comment="A digest of the root's id."),
    Column("version", BigInteger, nullable=False, comment="Redis's time. Only a later one may write."),
    Column("deleted", Boolean, nullable=False),
    Index("celeriac_versions_by_age", "app", "deleted", "version"),
)
