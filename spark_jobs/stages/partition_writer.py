"""Executors look up each key's row and write the parquet, with no row passing through the JVM."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from features.columns.digests import table_digest
from features.columns.ragged import Ragged, is_list, replace_leaves, with_list_columns
from features.config.pipeline import DataPipeline
from features.io.locations import Location
from features.store.manifest import ROW_ID, TIME, ColumnRecord, DataFile, MapRecord
from features.store.store import Store
from features.store.zch_maps import MapFiles
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import process_by_unit
from spark_jobs.stages.column_statistics import describe_column
from spark_jobs.stages.compute_features import StagedBatch
from spark_jobs.stages.map_lookup import ANY_DAY, ShuffledLookup, answers_by_shuffle, too_large, whole_map

ROW_GROUP_ROWS = 32_768
FILE_ROWS = 262_144
"""A file is closed with the piece that takes it past this."""
MapOf = Callable[[str, MapRecord], np.ndarray | None]
"""A table's whole map, unless its keys are looked up by shuffle."""


@dataclass(frozen=True)
class WrittenFile:
    day: date
    file: DataFile
    columns: dict[str, ColumnRecord]
    digest: str


def group_into_files(pieces: Sequence[StagedBatch]) -> list[list[StagedBatch]]:
    files: list[list[StagedBatch]] = []
    rows = 0
    for piece in sorted(pieces):
        if not files or files[-1][0].day != piece.day or rows >= FILE_ROWS:
            files.append([])
            rows = 0
        files[-1].append(piece)
        rows += piece.rows
    return files


@dataclass(frozen=True)
class PartitionWriter:
    pipeline: DataPipeline
    listed: frozenset[str]
    """The columns that are lists in every file."""
    maps: Mapping[date, Mapping[str, MapRecord]]
    store: Store
    staging: Location
    run: str
    row_group_rows: int = ROW_GROUP_ROWS

    def write_all(self, spark: SparkSession, pieces: Sequence[StagedBatch]) -> list[WrittenFile]:
        for day in self.maps:
            self.store.partition(day).make_folder()
        files = group_into_files(pieces)
        task_count = max(spark.sparkContext.defaultParallelism, sum(piece.rows for piece in pieces) // (4 * FILE_ROWS))
        shuffled = too_large(next(iter(self.maps.values())), self.pipeline.job.map_memory)
        held = {
            table: MapFiles(self.store.root, table) for table in self.pipeline.zch_tables() if table not in shuffled
        }

        # Hashing every day's map would take longer than a small day's rows, and a chain's last map covers its links.
        records = (each for day in {piece.day for piece in pieces} for each in self.maps[day].items())
        built_on = {(table, link) for table, record in records for link in record.chain[-2:-1]}

        def map_of(table: str, record: MapRecord) -> np.ndarray | None:
            return whole_map(held[table], record, (table, record.chain[-1]) in built_on) if table in held else None

        def write(number: int, answers: Iterable[bytes]) -> Iterator[pa.Table]:
            yield tasks.pickle_result((number, self._write(number, files[number], map_of, ShuffledLookup(answers))))

        def keys_of(number: int) -> dict[str, np.ndarray]:
            rows, features = self._rows(files[number]), self.pipeline.features
            return {
                table: np.concatenate([_keys(rows[features[n].column(n)]) for n in self.pipeline.tables[table]])
                for table in shuffled
            }

        if shuffled and files:
            days = [own[0].day for own in files]
            found = answers_by_shuffle(spark, self.store.root, self.maps, shuffled, days, keys_of, task_count)
            written = process_by_unit(
                found, len(files), task_count, lambda n, of: write(n, of(ANY_DAY)), tasks.RESULT_SCHEMA
            )
        else:
            written = tasks.map_items(
                spark, range(len(files)), task_count, lambda n, _: write(n, ()), tasks.RESULT_SCHEMA
            )
        self._permit.write(b"")
        try:
            return [each for _, each in sorted(tasks.collect_results(written), key=lambda pair: pair[0])]
        finally:
            self._permit.remove()

    @property
    def _permit(self) -> Location:
        """A task that Spark has given up on may run on after the commit. Without this file, it leaves nothing."""
        return self.staging / f"writing-{min(self.maps)}"

    def _rows(self, pieces: list[StagedBatch]) -> pa.Table:
        return pa.concat_tables([with_list_columns(piece.read(self.staging), self.listed) for piece in pieces])

    def _write(self, number: int, pieces: list[StagedBatch], map_of: MapOf, answers: ShuffledLookup) -> WrittenFile:
        day, pipeline = pieces[0].day, self.pipeline
        rows = _in_order(self._rows(pieces))
        digest, unknown = table_digest(rows.drop_columns(pipeline.source.keep)), {}
        for table, record in self.maps[day].items():
            owners = map_of(table, record)
            for name in pipeline.tables[table]:
                column = rows[key_column := pipeline.features[name].column(name)]
                if owners is not None:
                    found = record.layout.lookup(owners, _keys(column))
                else:
                    found = answers.rows(table, _keys(column))
                rows = rows.add_column(rows.column_names.index(key_column), name, replace_leaves(column, found))
                unknown[name] = record.layout.count_unknown(found)

        columns = {name: describe_column(pipeline, name, rows[name], unknown.get(name)) for name in rows.column_names}

        # Each attempt of a task has its own file, and only the one that Spark accepts is committed.
        location = self.store.partition(day) / f"part-{number:05d}-{self.run}-{uuid.uuid4().hex[:6]}.parquet"
        try:
            self._permit.read()
            file = write_file(location, rows, columns, self.row_group_rows)
            self._permit.read()
        except BaseException:
            location.remove()
            raise
        return WrittenFile(day, file, columns, digest)


def write_file(
    location: Location, rows: pa.Table, columns: Mapping[str, ColumnRecord], group_rows: int = ROW_GROUP_ROWS
) -> DataFile:
    options = _encodings(rows.schema, columns) | {"write_page_checksum": True, "write_statistics": [TIME]}
    with location.create() as file:
        pq.write_table(rows, file, group_rows, **options)
    groups = [min(group_rows, len(rows) - start) for start in range(0, len(rows), group_rows)]
    return DataFile(name=location.name, bytes=location.info().size, row_groups=groups)


def _in_order(rows: pa.Table) -> pa.Table:
    later, higher = (np.diff(rows[name].cast(pa.int64()).to_numpy()) for name in (TIME, ROW_ID))
    if not ((later > 0) | ((later == 0) & (higher >= 0))).all():
        rows = rows.sort_by([(TIME, "ascending"), (ROW_ID, "ascending")])
    return rows.combine_chunks()


def _encodings(schema: pa.Schema, columns: Mapping[str, ColumnRecord]) -> dict[str, Any]:
    """Small or rising integers are as compact packed into bits as with a dictionary, and quicker to write."""
    packed, others = list[str](), list[str]()
    for field in schema:
        path, kind = field.name, field.type
        while is_list(kind):
            path, kind = f"{path}.list.element", kind.value_type
        (
            packed if columns[field.name].encoding in ("zch_row", "index", "time", "row_id", "pointer") else others
        ).append(path)
    return {"use_dictionary": others, "column_encoding": dict.fromkeys(packed, "DELTA_BINARY_PACKED")}


def _keys(column: pa.ChunkedArray) -> np.ndarray:
    return Ragged.leaves(column).values.to_numpy()
