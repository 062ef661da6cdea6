"""Gives a new SQLite database MLflow's tables, in one transaction.

MLflow makes them by a long series of migrations, and cannot go on from one that was interrupted.
"""

import sqlite3
import tempfile
from pathlib import Path

from mlflow import MlflowClient

from features.runtime.errors import RecmillError
from features.tracking.database import connect, holds_records, table_names


def create_tables(file: Path) -> None:
    """Replaces those of an interrupted attempt. A database that holds any record is left as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        MlflowClient(f"sqlite:///{scratch}/template.db").search_experiments()
        with connect(Path(scratch, "template.db")) as template:
            statements = [each for each in template.iterdump() if each not in ("BEGIN TRANSACTION;", "COMMIT;")]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with connect(file) as database:
            database.execute("BEGIN IMMEDIATE")
            if holds_records(database):  # another job was first
                return
            tables = table_names(database)
            if any(name.endswith("experiments") for name in tables):  # MLflow's first table
                for name in tables:
                    database.execute(f'DROP TABLE "{name}"')
            for statement in statements:
                database.execute(statement)
            database.execute("COMMIT")
    except (OSError, sqlite3.Error) as error:
        raise RecmillError(
            f"Cannot make MLflow's database {file}: {error}. Mend that, or name another place in tracking.uri."
        ) from None
