"""Reads, on an executor, the columns of the events that Spark needs, and gives each row its time and day."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark import Accumulator

from features.columns.column import Column
from features.columns.days import Days, day_from_number, day_numbers, day_span, day_to_number
from features.columns.times import parse_event_times
from features.config.source import SourceSpec
from features.engine.input_table import InputTable
from features.io.chunk import FileChunk
from features.io.splits import FileSplit
from features.runtime.errors import RecmillError
from spark_jobs.ingest.rejects import BadRow, RejectLog, broken_records, skip_bad_rows
from spark_jobs.ingest.sql_columns import SqlColumns

INDEX_SCHEMA = pa.schema([("split", pa.int32()), ("ordinal", pa.int64()), ("day", pa.int32()), ("time", pa.int64())])
NO_DAY = np.iinfo(np.int32).min


@dataclass(frozen=True)
class EventReader:
    source: SourceSpec
    days: Days
    done: frozenset[date]
    events: InputTable
    views: SqlColumns
    counts: Accumulator[dict[int, Counter[date]]]
    log: RejectLog | None

    def __call__(self, number: int, split: FileSplit) -> Iterator[pa.Table]:
        return (placed for _, placed in self.with_chunks(number, split, ()))

    def with_chunks(self, number: int, split: FileSplit, more: Sequence[str]) -> Iterator[tuple[FileChunk, pa.Table]]:
        """Each table beside the same rows as they were read, with `more` columns."""
        columns = [*filter(None, [self.source.time]), *(name for name, _ in self.views.of(self.events).values())]
        counts, ordinal, logged = Counter[int](), 0, list[tuple[int, BadRow]]()
        for whole in self.events.read(split, list(dict.fromkeys([*columns, *more]))):
            chunk = replace(whole, table=whole.table.select(list(dict.fromkeys(columns))))
            rejects = broken_records(chunk)
            timed, times, days = self._times(chunk, split.file.day, rejects)
            dated = days != NO_DAY
            known = (chunk.positions[timed][dated], days[dated])
            if self.events.tolerant:
                days = self._days_near(chunk.positions[timed], known, split)
            counts.update(dict(zip(*(each.tolist() for each in np.unique(days, return_counts=True)), strict=True)))
            counts.update(
                self._days_near(np.array([reject.position for reject in rejects], int), known, split).tolist()
            )

            wanted = np.flatnonzero(np.isin(days, [day for day in np.unique(days) if self._wanted(day)]))
            part = chunk.take(timed[wanted])
            kept, views = skip_bad_rows(part, self.events.tolerant, partial(self._views, part), rejects)
            if views is not None:
                kept = wanted[kept]
                place = [
                    pa.repeat(number, len(kept)),
                    ordinal + timed[kept],
                    pa.array(days[kept], mask=days[kept] == NO_DAY),
                    times.take(kept),
                ]
                yield whole.take(timed[kept]), pa.table(dict(zip(INDEX_SCHEMA.names, place, strict=True)) | views)
            own_days = self._days_near(np.array([reject.position for reject in rejects], int), known, split).tolist()
            logged += [(day, reject) for day, reject in zip(own_days, rejects, strict=True) if self._wanted(day)]
            ordinal += len(chunk.positions)
        self.counts.add(
            {number: Counter({day_from_number(day): rows for day, rows in counts.items() if day != NO_DAY})}
        )
        if self.log:
            self.log.write((number, "read"), logged)

    def _views(self, chunk: FileChunk, rows: np.ndarray) -> dict[str, pa.Array]:
        return self.views.compute(self.events, chunk.take(rows).table)

    def _wanted(self, day: int) -> bool:
        """A row with no time stays, for `where` to drop or the fused pass to refuse."""
        return day == NO_DAY or (day_from_number(day) in self.days and day_from_number(day) not in self.done)

    def _times(
        self, chunk: FileChunk, own_day: date | None, rejects: list[BadRow]
    ) -> tuple[np.ndarray, pa.Array, np.ndarray]:
        """The rows whose time is not bad, with their times and the numbers of their days."""
        name, zone = self.source.time, self.source.timezone

        def parse(rows: np.ndarray) -> pa.Array:
            if name is None:
                return pa.repeat(day_span(own_day or date.min, zone)[0], len(rows))
            return parse_event_times(Column.of(chunk.take(rows).table, name), zone, self.source.time_format).cast(
                pa.int64()
            )

        rows, times = skip_bad_rows(chunk, self.events.tolerant, parse, rejects)
        times = pa.array([], pa.int64()) if times is None else times
        days = (
            np.full(len(rows), day_to_number(own_day))
            if own_day
            else day_numbers(times, zone).fill_null(NO_DAY).to_numpy()
        )
        return rows, times, days

    def _days_near(self, positions: np.ndarray, known: tuple[np.ndarray, np.ndarray], split: FileSplit) -> np.ndarray:
        """A bad row whose own day cannot be told counts against that of the row before it."""
        if split.file.day or not len(positions):
            return np.full(len(positions), day_to_number(split.file.day or date.min))
        if not len(known[0]):
            raise RecmillError(
                f"{split.file.location}: a whole stretch of rows has no time that can be read. Check "
                f"source.time_format."
            )
        return known[1][np.maximum(np.searchsorted(known[0], positions, "right") - 1, 0)]
