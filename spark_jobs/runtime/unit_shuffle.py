"""The shuffle behind all state that is carried from day to day: one task takes a unit of it through every day."""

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


def contribution_table(rows: Sequence[tuple[int, int, bytes]]) -> pa.Table:
    return pa.table([[own[n] for own in rows] for n in range(len(CONTRIBUTION_SCHEMA))], schema=CONTRIBUTION_SCHEMA)


def process_by_unit(
    contributions: DataFrame,
    units: int,
    least_tasks: int,
    carry: Callable[[int, DayPayloads], Iterable[pa.Table]],
    schema: pa.Schema,
) -> DataFrame:
    """Calls `carry` for every unit, with a function that gives a day's payloads. Days must be asked for in order."""
    spark = contributions.sparkSession

    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        for unit, runs in groupby(tasks.split_into_runs(batches, "unit", "day"), key=lambda run: run[0][0]):
            yield from carry(unit, _Cursor((day, batch) for (_, day), batch in runs).payloads)

    # Something for every unit, so that one with nothing new in these days is still carried forward.
    seeds = spark.range(0, units, 1, 1).select(F.col("id").cast("int"), F.lit(day_to_number(date.min)), F.lit(b""))
    # By hash, as before Spark 4.1, some tasks get several units while others get none.
    deal = "repartitionById" if hasattr(DataFrame, "repartitionById") else "repartition"
    task_count = min(units, max(spark.sparkContext.defaultParallelism, least_tasks))
    rows = getattr(contributions.union(seeds), deal)(task_count, F.col("unit"))
    return tasks.map_arrow(rows.sortWithinPartitions("unit", "day"), run, schema)


class _Cursor:
    def __init__(self, runs: Iterator[tuple[int, pa.RecordBatch]]) -> None:
        self.runs, self.next = runs, next(runs, None)

    def payloads(self, day: date) -> Iterator[bytes]:
        while self.next and self.next[0] <= day_to_number(day):
            if self.next[0] == day_to_number(day):
                yield from self.next[1]["payload"].to_pylist()
            self.next = next(self.runs, None)
