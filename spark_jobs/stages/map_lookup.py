"""Two ways for an executor to find the rows of keys. Neither moves an event row, and both give the same."""

import fcntl
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from features.columns.ragged import split_by_group
from features.columns.times import day_to_number
from features.io.locations import Location
from features.store.manifest import MapRecord
from features.store.zch_maps import MapFiles
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import CONTRIBUTION_SCHEMA, DayPayloads, process_by_unit

IN_MEMORY_ROWS = 2**21
ANY_DAY = date(1970, 1, 1)
"""Answers are gathered by file alone."""


def too_large(maps: Mapping[str, MapRecord], memory: int) -> list[str]:
    """The tables that are left over when an executor has taken the smallest maps that fit together."""
    names = sorted(maps, key=lambda name: maps[name].layout.rows)
    return [
        name
        for name, rows in zip(names, np.cumsum([maps[n].layout.rows for n in names]), strict=True)
        if rows * 8 > memory
    ]


def whole_map(files: MapFiles, record: MapRecord, checked_later: bool = False) -> np.ndarray:
    """A large map is unpacked once for each executor, into its scratch folder, and all its workers map that file."""
    if record.layout.rows <= IN_MEMORY_ROWS or (files.last and files.last[0] == record.chain):
        return files.followed(record) if checked_later else files.owners(record)
    # Spark names these folders to its workers, and removes them when the executor ends.
    scratch = os.environ.get("SPARK_LOCAL_DIRS", tempfile.gettempdir()).split(",")[0]
    folder = Path(scratch, f"recmill-map-{files.folder.name}")
    folder.mkdir(exist_ok=True)
    path = folder / f"{record.fingerprint}.keys"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            for other_day in folder.glob("*.keys"):  # a worker that has one mapped keeps it
                other_day.unlink()
            with open(folder / "draft", "wb") as draft:
                draft.writelines(part.data for part in files.parts(record))
            (folder / "draft").rename(path)
        files.last = record.chain, np.asarray(np.memmap(path, np.int64, "c"))
    return files.last[1]


def answers_by_shuffle(
    spark: SparkSession,
    root: Location,
    maps: Mapping[date, Mapping[str, MapRecord]],
    tables: Sequence[str],
    days_of_files: Sequence[date],
    keys_of: Callable[[int], Mapping[str, np.ndarray]],
    task_count: int,
) -> DataFrame:
    """Sends each file's distinct keys to the parts that they belong in. The rows come back with the file as unit."""
    layouts = {table: next(iter(maps.values()))[table].layout for table in tables}
    units = [(table, part) for table in tables for part in range(len(layouts[table].parts))]

    def ask(number: int, day: date) -> Iterator[pa.Table]:
        for table, repeated in keys_of(number).items():
            keys, first = np.unique(repeated), units.index((table, 0))
            rows = [
                {"unit": first + part, "day": day_to_number(day), "payload": pickle.dumps((number, own))}
                for part, own in split_by_group(keys, layouts[table].part_of(keys))
            ]
            yield pa.Table.from_pylist(rows, CONTRIBUTION_SCHEMA)

    def answer(unit: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        (table, part), known = units[unit], None
        files, layout = MapFiles(root, table), layouts[table]
        for day, records in maps.items():
            known = records[table].chain, files.part_owners(records[table], part, known)
            for number, keys in map(pickle.loads, payloads(day)):
                payload = pickle.dumps((table, keys, layout.lookup(known[1], keys, layout.parts[part].start)))
                yield pa.table([[number], [day_to_number(ANY_DAY)], [payload]], schema=CONTRIBUTION_SCHEMA)

    questions = tasks.map_items(spark, days_of_files, task_count, ask, CONTRIBUTION_SCHEMA)
    return process_by_unit(questions, len(units), len(units), answer, CONTRIBUTION_SCHEMA)


class ShuffledLookup:
    """The rows of one file's keys."""

    def __init__(self, payloads: Iterable[bytes]) -> None:
        given, self.tables = list(map(pickle.loads, payloads)), {}
        for table in {table for table, *_ in given}:
            keys, rows = (np.concatenate([each[field] for each in given if each[0] == table]) for field in (1, 2))
            order = np.argsort(keys)
            self.tables[table] = keys[order], rows[order]

    def rows(self, table: str, keys: np.ndarray) -> np.ndarray:
        known, rows = self.tables.get(table, (keys[:0], keys[:0]))
        places = np.searchsorted(known, keys)
        if not np.array_equal(known[places], keys):
            raise RuntimeError(f"Spark gave no row for some keys of {table}.")
        return rows[places]
