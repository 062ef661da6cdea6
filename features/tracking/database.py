"""Inspects MLflow's SQLite database directly, before MLflow opens it and creates or migrates its tables."""

import sqlite3
from contextlib import closing
from pathlib import Path

from features.runtime.errors import RecmillError

SEEDED_TABLES = ("alembic_version", "workspaces")
"""MLflow's migrations put rows into these."""


def connect(file: Path) -> closing[sqlite3.Connection]:
    """A connection without implicit transactions, which waits for other writers as long as MLflow does."""
    return closing(sqlite3.connect(file, timeout=20, isolation_level=None))


def table_names(database: sqlite3.Connection) -> list[str]:
    """The names of the database's tables, without SQLite's internal ones."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return [name for (name,) in database.execute(query)]


def holds_records(database: sqlite3.Connection) -> bool:
    """Whether any table has a record. A fully created database has one, as MLflow adds the default experiment last."""
    tables = sorted(table_names(database), key=lambda name: name != "experiments")
    return any(
        database.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone()
        for name in tables
        if name.removeprefix("_alembic_tmp_") not in SEEDED_TABLES
    )


def is_missing_or_empty(file: Path) -> bool:
    """Whether the file is missing or holds no records, as when a job was killed while MLflow created the tables."""
    if not file.exists():
        return True
    try:
        with connect(file) as database:
            return not holds_records(database)
    except sqlite3.Error as error:
        raise RecmillError(
            f"Cannot read MLflow's database {file}: {error}. If it is damaged, restore it from a copy."
        ) from None
