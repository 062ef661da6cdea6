"""The shuffle behind all state that is carried from day to day, such as ZCH maps and point-in-time events.

State is cut into numbered units, such as one for each part of a table's keys. Tasks that read rows emit contributions:
payloads of bytes, each addressed to a unit and a day. After the shuffle one task takes a unit through all the days in
order, so that any number of days costs one Spark job.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from itertools import groupby

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from features.columns.days import day_to_number
from spark_jobs.runtime import tasks

CONTRIBUTION_SCHEMA = pa.schema([("unit", pa.int32()), ("day", pa.int32()), ("payload", pa.binary())])
DayPayloads = Callable[[date], Iterator[bytes]]
"""Yields one unit's payloads for a day. Days must be asked for in order."""


def contribution_table(contributions: Sequence[tuple[int, int, bytes]]) -> pa.Table:
    """Makes a table of (unit, day number, payload) tuples."""
    columns = [[contribution[field] for contribution in contributions] for field in range(len(CONTRIBUTION_SCHEMA))]
    return pa.table(columns, schema=CONTRIBUTION_SCHEMA)


def process_by_unit(
    contributions: DataFrame,
    unit_count: int,
    min_tasks: int,
    process_unit: Callable[[int, DayPayloads], Iterable[pa.Table]],
    schema: pa.Schema,
) -> DataFrame:
    """Returns the rows that `process_unit(unit, payloads)` yields. It is called once for every unit."""
    spark = contributions.sparkSession

    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        for unit, runs in groupby(tasks.split_into_runs(batches, "unit", "day"), key=lambda run: run[0][0]):
            cursor = _DayCursor((day, batch) for (_, day), batch in runs)
            yield from process_unit(unit, cursor.payloads)

    # An empty row for every unit, so that one with nothing new in these days is still carried forward.
    units = spark.range(0, unit_count, numPartitions=1)
    placeholders = units.select(F.col("id").cast("int"), F.lit(day_to_number(date.min)), F.lit(b""))
    # Before Spark 4.1 units are partitioned by hash, so some tasks get several while others get none.
    repartition = "repartitionById" if hasattr(DataFrame, "repartitionById") else "repartition"
    task_count = min(unit_count, max(spark.sparkContext.defaultParallelism, min_tasks))
    shuffled = getattr(contributions.union(placeholders), repartition)(task_count, F.col("unit"))
    return tasks.map_arrow(shuffled.sortWithinPartitions("unit", "day"), run, schema)


class _DayCursor:
    """Walks once through a unit's batches, which come with their day numbers and in that order."""

    def __init__(self, batches: Iterator[tuple[int, pa.RecordBatch]]) -> None:
        self._batches = batches
        self._current = next(batches, None)

    def payloads(self, day: date) -> Iterator[bytes]:
        while self._current and self._current[0] <= day_to_number(day):
            day_number, batch = self._current
            if day_number == day_to_number(day):
                yield from batch["payload"].to_pylist()
            self._current = next(self._batches, None)
