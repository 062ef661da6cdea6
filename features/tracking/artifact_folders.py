"""Keeps MLflow's artifacts with their SQLite database when the folder that holds both is moved or copied.

MLflow records absolute paths. Left alone, a copy would read, change and delete the original's models.
"""

import os
import shutil
import sqlite3
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from features.io.locations import DRAFT_PREFIX
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.tracking.database import connect, is_missing_or_empty, sqlite_file, table_names

DEFAULT_ARTIFACT_FOLDER = "mlartifacts"
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)


@dataclass(frozen=True)
class Move:
    """One experiment's artifacts."""

    recorded_uri: str
    new_folder: Path
    subfolders: list[str]
    """Of its runs and logged models."""

    @property
    def old_folder(self) -> Path:
        return _path_of(self.recorded_uri)


def relocate_artifacts(file: Path) -> None:
    """Points the records at the artifacts beside the database. The old folder is only read.

    A database that may not be written stays as it is, and is read through `current_location`.
    """
    if not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
        return
    try:
        for move in _pending_moves(file):
            _copy_missing(move)
            _rewrite_paths(file, move)
            say(f"This project was moved or copied. Its runs and models are now those in {move.new_folder}.")
    except (OSError, sqlite3.Error) as error:
        raise RecmillError(
            f"{file} was moved or copied, and cannot be pointed at the models beside it: {error}. "
            "Mend that, and run this again."
        ) from None


def current_artifact_uri(tracking_uri: str, location: str) -> str:
    """Where the files are that MLflow has recorded at `location`."""
    if not (file := sqlite_file(tracking_uri)) or not location.startswith("file://"):
        return location
    for move in _pending_moves(file):
        if f"{location}/".startswith(f"{move.recorded_uri}/"):
            return move.new_folder.as_uri() + location.removeprefix(move.recorded_uri)
    return location


def _pending_moves(file: Path) -> list[Move]:
    if is_missing_or_empty(file):
        return []
    moves = []
    with connect(file) as database:
        if "logged_models" not in table_names(database):  # MLflow will ask for its upgrade
            return []
        query = "SELECT experiment_id, name, creation_time, artifact_location FROM experiments"
        for experiment_id, name, created, uri in database.execute(query).fetchall():
            if not (uri or "").startswith("file://"):
                continue
            old = _path_of(uri)
            tails = (Path(*old.parts[start:]) for start in range(len(old.parts) - 1, 0, -1))
            beside = [file.parent / tail for tail in tails if (file.parent / tail).is_dir()]
            if old.is_dir() and any(map(old.samefile, beside)):
                continue
            subfolders = _subfolders(database, experiment_id)
            # Their names are random, so a folder that has one of them is this experiment's.
            new = next((folder for folder in beside if any((folder / each).is_dir() for each in subfolders)), None)
            if not new and old.parts[-2:] == (DEFAULT_ARTIFACT_FOLDER, name):
                original = old.parents[1] / file.name
                if original.exists() and not original.samefile(file) and _has_experiment(original, name, created):
                    new = file.parent / DEFAULT_ARTIFACT_FOLDER / name  # the database was copied without its artifacts
            if new:
                moves.append(Move(uri, Path(os.path.normpath(new)), subfolders))
    return moves


def _path_of(uri: str) -> Path:
    return Path(os.path.normpath(url2pathname(urlsplit(uri).path)))


def _subfolders(database: sqlite3.Connection, experiment_id: int) -> list[str]:
    query = """SELECT run_uuid FROM runs WHERE experiment_id = :id UNION ALL
        SELECT 'models/' || model_id FROM logged_models WHERE experiment_id = :id AND lifecycle_stage = 'active'"""
    return [name for (name,) in database.execute(query, {"id": experiment_id})]


def _has_experiment(file: Path, name: str, created: int) -> bool:
    if is_missing_or_empty(file):
        return False
    with connect(file) as database:
        query = "SELECT 1 FROM experiments WHERE name = ? AND creation_time = ?"
        return bool(database.execute(query, (name, created)).fetchone())


def _copy_missing(move: Move) -> None:
    """Runs and models that were written to the old folder after the project had left it. Each appears whole."""
    for name in move.subfolders:
        source, target = move.old_folder / name, move.new_folder / name
        if source.is_dir() and not target.exists():
            draft = target.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex[:8]}-{target.name}")
            try:
                shutil.copytree(source, draft)
                draft.rename(target)
            except OSError:
                shutil.rmtree(draft, ignore_errors=True)
                if not target.exists():  # else another process was first
                    raise


def _rewrite_paths(file: Path, move: Move) -> None:
    with connect(file) as database:
        database.execute("BEGIN IMMEDIATE")
        for table, column in PATH_COLUMNS:
            database.execute(
                f"""UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)
                WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'""",
                {"old": move.recorded_uri, "new": move.new_folder.as_uri()},
            )
        database.execute("COMMIT")
