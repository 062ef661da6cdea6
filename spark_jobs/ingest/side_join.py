"""Joins a side table, or its daily snapshots, and copies it into the store, from where it travels with the model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from features.columns.days import day_from_number, day_to_number
from features.columns.ragged import to_mask
from features.columns.side_table import rows_with_keys
from features.config.pipeline import DataPipeline
from features.engine.input_table import InputTable, side_key_columns, snapshot_before, stored_side_rows
from features.io.locations import Location
from features.io.splits import FileSplit, InputFile
from features.runtime.errors import RecmillError, excerpt
from features.store.manifest import SideTableRecord
from spark_jobs.ingest.sql_columns import SqlColumns
from spark_jobs.planning.build_plan import PassPlan, files_fingerprint
from spark_jobs.runtime import tasks

BROADCAST_BYTES = 32 * 2**20
SNAPSHOT = "__snapshot"


def needed_files(files: Sequence[InputFile], plan: PassPlan) -> list[InputFile]:
    """The snapshots that some day to be built may join. There is always one, to give the columns."""
    taken = sorted({file.day for file in files if file.day})
    folders = {file.day for file in plan.files if file.day}

    def serves(snapshot: date, until: date) -> bool:
        first, last = max(snapshot + timedelta(1), plan.days.start or date.min), min(until, plan.days.end or date.max)
        if folders:
            return any(first <= day <= last for day in folders)
        return (last - first).days + 1 > sum(first <= day <= last for day in plan.done)

    wanted = {day for day, until in zip(taken, [*taken[1:], date.max], strict=False) if serves(day, until)}
    return [file for file in files if file.day is None or file.day in (wanted or taken[:1])]


@dataclass(frozen=True)
class SideJoin:
    pipeline: DataPipeline
    number: int
    source: InputTable
    root: Location | None = None
    """The store's, if the table is to be copied there."""
    run: str = ""
    stored: Sequence[SideTableRecord] = ()
    """Each join's copy from an earlier job, which serves if neither the table nor what is wanted of it has changed."""
    forgotten: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Keys by the events' column. The copy lacks their rows."""

    @property
    def key(self) -> list[str]:
        return list(self.pipeline.source.joins[self.number].key)

    @property
    def columns(self) -> list[str]:
        """The columns that scoring may need: inputs of features, and keys of later joins."""
        needed = {*self.pipeline.inputs(), *(name for join in self.pipeline.source.joins for name in join.key)}
        return [name for name in self.source.types if name in needed]

    @property
    def shuffled(self) -> bool:
        return self.source.size > BROADCAST_BYTES

    def snapshot(self, day: date) -> list[InputFile]:
        if not (files := snapshot_before(day, self.source.files)):
            raise RecmillError(
                f"source.joins.{self.number}: there is no snapshot from before {day}. A day is joined with the "
                "table as it stood before that day began: add an earlier snapshot, or begin later with --start."
            )
        return files

    def record(self, day: date) -> SideTableRecord:
        """The copy of what `day` is joined with."""
        files = self.snapshot(day)
        record = SideTableRecord(
            key=self.key,
            columns=self.columns,
            folder=f"sides/{self.number}-{files[0].day or 'all'}-{self.run}",
            fingerprint=files_fingerprint(files),
            encoding=self.source.layout.encoding,
            normalized=sorted(name for name, column in self.source.ids.items() if column.normalize),
        )
        for old in self.stored[self.number : self.number + 1]:
            if old == record.model_copy(update={"folder": old.folder}):
                return old
        return record

    def attach(self, events: DataFrame, key: list[str], views: SqlColumns) -> DataFrame:
        """`key` has the events' side of it."""
        own_key = side_key_columns(self.pipeline.source.joins[self.number])
        table = self._rows(events, own_key, views)
        same = [F.col(ours) == F.col(theirs) for ours, theirs in zip(key, own_key, strict=True)]
        if taken := sorted({day_to_number(file.day) for file in self.source.files if file.day}):
            earlier = F.filter(F.array(*map(F.lit, taken)), lambda snapshot: snapshot < F.col("day"))
            same.append(F.array_max(earlier) == F.col(SNAPSHOT))
        return events.join(table if self.shuffled else F.broadcast(table), same, "left").drop(SNAPSHOT, *own_key)

    def _copies(self) -> Mapping[date | None, Location]:
        days = {file.day for file in self.source.files}
        records = {day: self.record(day + timedelta(1) if day else date.max) for day in days}
        return {
            day: self.root / record.folder for day, record in records.items() if self.root and record not in self.stored
        }

    def _rows(self, events: DataFrame, key: Mapping[str, str], views: SqlColumns) -> DataFrame:
        join, side, carried, copies = (
            self.pipeline.source.joins[self.number],
            self.source.for_tasks(),
            self.columns,
            self._copies(),
        )
        forgotten = self.forgotten
        for folder in copies.values():
            folder.make_folder()

        def read(split_number: int, split: FileSplit) -> Iterator[pa.Table]:
            for chunk_number, chunk in enumerate(side.read(split, list(side.names))):
                with chunk.blame():
                    stored = stored_side_rows(join, side, chunk.table, carried)
                    snapshot = pa.repeat(day_to_number(split.file.day or date.min), len(stored))
                    table = pa.table(
                        {SNAPSHOT: snapshot} | {name: stored[name] for name in key} | views.compute(side, chunk.table)
                    )
                keyed = np.all([to_mask(stored[name].is_valid()) for name in key], axis=0)
                if folder := copies.get(split.file.day):
                    content, copied = pa.BufferOutputStream(), stored.filter(keyed)
                    pq.write_table(copied.filter(~rows_with_keys(copied, list(join.key), forgotten)), content)
                    with suppress(FileExistsError):  # from an earlier attempt of this task
                        (folder / f"part-{split_number:05d}-{chunk_number:05d}.parquet").publish(content.getvalue())
                yield table.filter(keyed)

        spark = events.sparkSession
        schema = pa.schema([(SNAPSHOT, pa.int32()), *((name, pa.string()) for name in key), *views.fields(side)])
        rows = tasks.map_items(spark, self.source.splits, tasks.count_for_bytes(spark, self.source.size), read, schema)
        commonest = rows.groupBy(SNAPSHOT, *key).count().orderBy(F.desc("count"), SNAPSHOT, *key).first()
        if commonest is None:
            raise RecmillError(f"source.joins.{self.number}: {self.source.files[0].location} has no rows with a key.")
        if commonest["count"] > 1:
            file = next(file for file in self.source.files if (file.day or date.min) == day_from_number(commonest[0]))
            raise RecmillError(
                f"source.joins.{self.number}: the key {', '.join(map(excerpt, commonest[1:-1]))} is on "
                f"{commonest['count']} "
                f"rows of {file.location}. A join would double its events: keep one row for each key."
            )
        return rows
