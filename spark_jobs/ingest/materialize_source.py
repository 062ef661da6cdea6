"""Catalog tables and other Spark data sources."""

import uuid
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from features.config.source import InputTableSpec
from features.io.file_listing import list_files
from features.io.lake_tables import LakeTableError
from features.io.locations import Location
from features.io.splits import InputFile
from features.runtime.errors import RecmillError
from spark_jobs.runtime import tasks
from spark_jobs.runtime.session import plain_spark_message


def _refuse_table_files(path: str, setting: str) -> None:
    try:
        list_files(path, setting)
    except LakeTableError:
        raise
    except RecmillError:  # Spark reaches places that Arrow does not
        pass


def materialize_table(
    spark: SparkSession, spec: InputTableSpec, setting: str, folder: Location, limit: int | None = None
) -> list[InputFile]:
    """Copies a catalog table or another Spark data source to parquet, where it is read like any file."""
    if spec.path and spec.format in (None, "parquet", "orc"):
        _refuse_table_files(spec.path, f"{setting}.path")
    reader = spark.read.options(**(spec.options or {}))
    try:
        rows = reader.table(spec.table) if spec.table else reader.load(spec.path, spec.format)
    except Exception as error:
        raise RecmillError(f"{setting}: Spark cannot read it: {plain_spark_message(error)}") from None
    rows = rows.limit(limit) if limit else rows
    folder.make_folder()

    def write(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        if (first := next(batches, None)) is not None:
            name = f"{uuid.uuid4().hex}.parquet"
            with (folder / name).create() as file, pq.ParquetWriter(file, first.schema) as writer:
                writer.write_batch(first)
                for batch in batches:
                    writer.write_batch(batch)
            yield tasks.pickle_result(name)

    # Only the files of tasks that succeeded count. They take their task's number, so that row ids are repeatable.
    written = tasks.collect_results(tasks.map_arrow(rows, write, tasks.RESULT_SCHEMA))
    if not written:
        raise RecmillError(f"{setting} has no rows.")
    found = {file.name: file for file in list_files(folder, setting)}
    return [replace(found[name], name=f"part-{number}") for number, name in enumerate(written)]
