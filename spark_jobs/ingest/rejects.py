"""Handles bad rows. They fail the job, unless they are within `source.max_rejects`: then they go to a file."""

import json
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import Accumulator

from features.columns.days import day_from_number, describe_days
from features.io.chunk import FileChunk
from features.runtime.console import plural, warn
from features.runtime.errors import BadValues, RecmillError, excerpt
from features.store.store import Store
from features.store.suppression import FORGOTTEN_ID, SuppressionList

Result = TypeVar("Result")
STORED_COLUMNS = ("file", "place", "reason", "record")


@dataclass(frozen=True)
class BadRow:
    """A record that could not be parsed, or a row with a value that was refused."""

    position: int
    """The record's position in its file, as in `FileChunk.positions`."""
    file: str
    place: str
    """The position in words, such as "line 77"."""
    reason: str
    record: str
    """The line, or the columns that had been read of it, as JSON."""
    message: str
    """The error that would have failed the job. It quotes the first of the rows that were refused together."""


@dataclass(frozen=True)
class RejectFile:
    """A file of one day's bad rows. `example` is the message about its first row."""

    day: date
    name: str
    row_count: int
    example: str


def broken_records(chunk: FileChunk) -> list[BadRow]:
    """Returns the records that the reader could not parse."""
    file = str(chunk.origin)
    bad_rows = []
    for position, fault, text in chunk.malformed:
        place = chunk.describe_position(position)
        bad_rows.append(BadRow(position, file, place, fault, text, f"{file}, {place}: {fault}: {excerpt(text)}"))
    return bad_rows


def skip_bad_rows(
    chunk: FileChunk, compute: Callable[[np.ndarray], Result], tolerant: bool, bad_rows: list[BadRow]
) -> tuple[np.ndarray, Result | None]:
    """Calls `compute` with the indices of the chunk's rows. Returns the indices that it accepted, and its result.

    If it raises `BadValues` and the job is `tolerant`, those rows are added to `bad_rows` and it is called again
    without them. The result is None if no row is left.
    """
    row_indices = np.arange(len(chunk.positions))
    while len(row_indices):
        remaining = chunk.take(row_indices)
        with remaining.locate_errors():
            try:
                return row_indices, compute(row_indices)
            except BadValues as error:
                if not tolerant:
                    raise
                bad_rows += _describe_rows(remaining.take(error.bad_row_indices), error)
                row_indices = np.delete(row_indices, error.bad_row_indices)
    return row_indices, None


def _describe_rows(refused: FileChunk, error: BadValues) -> list[BadRow]:
    if error.subject.removeprefix("column ") in refused.joined:  # finding its line there would take a scan
        error.subject += " of the joined side table"
    file = str(refused.origin)
    reason = f"{error.subject}: {error.problem}"
    message = f"{file}, {error.describe(refused.describe_row(0))}"
    records = [json.dumps(record, default=str, ensure_ascii=False) for record in refused.table.to_pylist()]
    return [
        BadRow(int(refused.positions[row]), file, refused.describe_row(row), reason, record, message)
        for row, record in enumerate(records)
    ]


@dataclass(frozen=True)
class RejectLog:
    """Lets tasks write their bad rows to the store, and tells the driver how many there were."""

    store: Store
    run: str
    """A unique id that goes into the names of the files."""
    files_by_task: Accumulator[dict[Any, list[RejectFile]]] = field(repr=False)
    suppression: SuppressionList

    def write(self, task_key: object, rejects: Sequence[tuple[int, BadRow]]) -> None:
        """Writes a file for each day among `rejects`, which are (day number, bad row) pairs.

        A task that runs again replaces its earlier entry under `task_key`.
        """
        rows_by_day: dict[int, list[BadRow]] = {}
        unsafe_messages = set()
        is_forgotten = self.suppression.mentioned_in([row.record for _, row in rejects])
        for (day_number, row), hide in zip(rejects, is_forgotten, strict=True):
            if hide:  # the row is still counted, as a short id such as 1 may have matched by chance
                unsafe_messages.add(row.message)
                row = replace(row, record=FORGOTTEN_ID)
            rows_by_day.setdefault(day_number, []).append(row)

        files = []
        for day_number, rows in sorted(rows_by_day.items()):
            rows.sort(key=lambda row: row.position)
            first = rows[0]
            example = first.message
            if example in unsafe_messages:
                example = f"{first.file}, {first.place}: {first.reason}"
            day = day_from_number(day_number)
            files.append(RejectFile(day, self._write_file(day, rows), len(rows), example))
        self.files_by_task.add({task_key: files})

    def files(self) -> list[RejectFile]:
        """Returns the files that the finished tasks wrote, in the order of the input."""
        return [file for _, files in sorted(self.files_by_task.value.items()) for file in files]

    def require_within(self, max_share: float, source_rows: Counter[date]) -> None:
        """Raises if more than that share of any day's rows were bad."""
        files = self.files()
        for day in sorted({file.day for file in files}):
            day_files = [file for file in files if file.day == day]
            rejected = sum(file.row_count for file in day_files)
            if rejected > max_share * source_rows[day]:
                raise RecmillError(
                    f"{day}: {rejected:,} of {source_rows[day]:,} rows are bad, which is over source.max_rejects "
                    f"({max_share}), so the day was not written. For example: {day_files[0].example}"
                )

    def warn_if_any(self) -> None:
        """Tells the user how many rows were bad, and where they are kept."""
        if files := self.files():
            rows = plural(sum(file.row_count for file in files), "bad row")
            days = describe_days(list({file.day for file in files}))
            warn(f"{rows} of {days} went to {self.store.root / 'rejects'}. For example: {files[0].example}")

    def _write_file(self, day: date, rows: list[BadRow]) -> str:
        folder = self.store.rejects(day)
        folder.make_folder()
        name = f"part-{self.run}-{uuid.uuid4().hex[:8]}.parquet"
        with (folder / name).create() as file:
            pq.write_table(
                pa.table({column: [getattr(row, column) for row in rows] for column in STORED_COLUMNS}), file
            )
        return name
