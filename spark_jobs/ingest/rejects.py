"""Bad rows. They fail the job, or, up to `source.max_rejects` of a day, go to a file with the reason."""

import json
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import groupby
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


@dataclass(frozen=True)
class BadRow:
    position: int
    file: str
    place: str
    reason: str
    record: str
    """The line, or the columns that had been read of it, as JSON."""
    message: str


@dataclass(frozen=True)
class RejectFile:
    day: date
    name: str
    rows: int
    example: str


def broken_records(chunk: FileChunk) -> list[BadRow]:
    found = [
        (position, str(chunk.origin), chunk.place(position), fault, text) for position, fault, text in chunk.broken
    ]
    return [BadRow(*each, f"{each[1]}, {each[2]}: {each[3]}: {excerpt(each[4])}") for each in found]


def skip_bad_rows(
    chunk: FileChunk, tolerant: bool, work: Callable[[np.ndarray], Result], rejects: list[BadRow]
) -> tuple[np.ndarray, Result | None]:
    """Calls `work` with the numbers of rows, leaving out those that it refuses. Gives the rows left, and the result."""
    kept = np.arange(len(chunk.positions))
    while len(kept):
        part = chunk.take(kept)
        with part.blame():
            try:
                return kept, work(kept)
            except BadValues as error:
                if not tolerant:
                    raise
                bad, file = part.take(error.rows), str(chunk.origin)
                if error.subject.removeprefix("column ") in chunk.joined:  # finding its line would take a scan
                    error.subject += " of the joined side table"
                reason, message = f"{error.subject}: {error.problem}", f"{file}, {error.describe(bad.where(0))}"
                for row, record in enumerate(bad.table.to_pylist()):
                    text = json.dumps(record, default=str, ensure_ascii=False)
                    rejects.append(BadRow(int(bad.positions[row]), file, bad.where(row), reason, text, message))
                kept = np.delete(kept, error.rows)
    return kept, None


@dataclass(frozen=True)
class RejectLog:
    """Where the tasks of one job put their rejects."""

    store: Store
    run: str
    notes: Accumulator[dict[Any, list[RejectFile]]] = field(repr=False)
    suppression: SuppressionList

    def write(self, key: object, rejects: Sequence[tuple[int, BadRow]]) -> None:
        """Each comes with the number of its day. A task that runs again replaces what it noted under `key`."""
        files, forgotten = [], self.suppression.mentions([own.record for _, own in rejects])
        # Such a row still counts as bad, as an id may be a mere 1.
        rejects = [
            (day, replace(own, record=FORGOTTEN_ID) if hidden else own)
            for (day, own), hidden in zip(rejects, forgotten, strict=True)
        ]
        # Rows that one error refused share a message, which quotes the first of them.
        telling = {own.message for (_, own), hidden in zip(rejects, forgotten, strict=True) if hidden}
        for number, own in groupby(
            sorted(rejects, key=lambda each: (each[0], each[1].position)), key=lambda each: each[0]
        ):
            rows, folder = [reject for _, reject in own], self.store.rejects(day_from_number(number))
            name = f"part-{self.run}-{uuid.uuid4().hex[:8]}.parquet"
            folder.make_folder()
            with (folder / name).create() as file:
                columns = ("file", "place", "reason", "record")
                pq.write_table(pa.table({column: [getattr(row, column) for row in rows] for column in columns}), file)
            first = rows[0]
            example = f"{first.file}, {first.place}: {first.reason}" if first.message in telling else first.message
            files.append(RejectFile(day_from_number(number), name, len(rows), example))
        self.notes.add({key: files})

    def files(self) -> list[RejectFile]:
        return [file for _, files in sorted(self.notes.value.items()) for file in files]

    def enforce(self, share: float, source_rows: Counter[date]) -> None:
        rejected = Counter[date]()
        for file in (files := self.files()):
            rejected[file.day] += file.rows
        for day, rows in sorted(rejected.items()):
            if rows > share * source_rows[day]:
                example = next(file.example for file in files if file.day == day)
                raise RecmillError(
                    f"{day}: {rows:,} of {source_rows[day]:,} rows are bad, which is over source.max_rejects "
                    f"({share}), so the day was not written. For example: {example}"
                )

    def report(self) -> None:
        if files := self.files():
            rows, days = sum(file.rows for file in files), list({file.day for file in files})
            warn(
                f"{plural(rows, 'bad row')} of {describe_days(days)} went to "
                f"{self.store.root / 'rejects'}. For example: {files[0].example}"
            )
