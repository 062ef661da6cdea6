"""What must be checked before MLflow opens a tracking database. The trainer and Spark's scoring job both call it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from features.runtime.errors import RecmillError

DRIVER_PACKAGES = {"psycopg": "'psycopg[binary]'", "psycopg2": "psycopg2-binary", "mysqldb": "mysqlclient"}
SEEDED_TABLES = ("alembic_version", "workspaces")
"""MLflow's migrations put rows into these."""


def sqlite_file(uri: str) -> Path | None:
    """The absolute path that a tracking URI opens, if that is an SQLite file."""
    if not uri.startswith("sqlite:///"):
        return None
    from sqlalchemy import make_url  # it comes with MLflow, which not every installation has

    name = make_url(uri).database
    return Path(name).absolute() if name and not name.startswith((":memory:", "file:")) else None


def absolute_uri(uri: str) -> str:
    """MLflow keeps one connection for each URI, so a relative one would stay in the folder of its first use."""
    if uri.startswith("sqlite:////") or not (file := sqlite_file(uri)):
        return uri
    from sqlalchemy import make_url

    return make_url(uri).set(database=str(file)).render_as_string()


def require_driver(uri: str) -> None:
    """Connects to nothing. The errors leave out the URI, which may hold a password."""
    scheme = uri.partition("://")[0]
    if scheme.partition("+")[0] not in ("postgresql", "mysql", "mssql"):
        return
    from sqlalchemy import exc, make_url

    subject = f"The {scheme}:// tracking URI (tracking.uri, or MLFLOW_TRACKING_URI)"
    try:
        dialect = make_url(uri).get_dialect()
    except (exc.ArgumentError, ValueError):
        raise RecmillError(
            f"{subject} cannot be read, or names an unknown driver. Write it as DIALECT[+DRIVER]://USER@HOST:PORT/DATABASE."
        ) from None
    try:
        dialect.import_dbapi()
    except ImportError:
        package = DRIVER_PACKAGES.get(dialect.driver, dialect.driver)
        raise RecmillError(f"{subject} needs the driver {dialect.driver}. Run: pip install {package}") from None


def connect(file: Path) -> closing[sqlite3.Connection]:
    """Without implicit transactions, and as patient with other writers as MLflow is."""
    return closing(sqlite3.connect(file, timeout=20, isolation_level=None))


def table_names(database: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return [name for (name,) in database.execute(query)]


def holds_records(database: sqlite3.Connection) -> bool:
    """Every database that MLflow has finished making does, as its last step adds the default experiment."""
    tables = sorted(table_names(database), key=lambda name: name != "experiments")
    return any(
        database.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone()
        for name in tables
        if name.removeprefix("_alembic_tmp_") not in SEEDED_TABLES
    )


def is_missing_or_empty(file: Path) -> bool:
    """Whether it is missing, or holds nothing, as when a job was killed while it made the tables."""
    if not file.exists():
        return True
    try:
        with connect(file) as database:
            return not holds_records(database)
    except sqlite3.Error as error:
        raise RecmillError(
            f"Cannot read MLflow's database {file}: {error}. If it is damaged, restore it from a copy."
        ) from None
