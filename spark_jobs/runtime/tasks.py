"""Runs Python functions as Spark tasks."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark import Accumulator, AccumulatorParam
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from features.runtime.allocator import keep_freed_blocks

Item = TypeVar("Item")

BYTES_PER_TASK = 128 * 2**20
RESULT_SCHEMA = pa.schema([("result", pa.binary())])


def map_items(
    spark: SparkSession,
    items: Sequence[Item],
    tasks: int,
    function: Callable[[int, Item], Iterable[pa.Table]],
    schema: pa.Schema,
) -> DataFrame:
    """The rows that `function(number, item)` gives. Each task takes a run of neighbouring items, in order."""

    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        for batch in batches:
            for number in batch["id"].to_pylist():
                yield from function(number, items[number])

    return map_arrow(spark.range(0, len(items), 1, max(1, min(tasks, len(items)))), run, schema)


def count_for_bytes(spark: SparkSession, size: int) -> int:
    """How many tasks should share input of this size."""
    return max(spark.sparkContext.defaultParallelism, size // BYTES_PER_TASK)


def map_arrow(
    rows: DataFrame, function: Callable[[Iterator[pa.RecordBatch]], Iterable[pa.Table]], schema: pa.Schema
) -> DataFrame:
    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        keep_freed_blocks()
        for table in function(iter(batches)):
            yield from table.cast(schema).combine_chunks().to_batches()

    return rows.mapInArrow(run, from_arrow_schema(schema, prefer_timestamp_ntz=True))


def pickle_result(result: object) -> pa.Table:
    """A small result for the driver. Pickles only pass between the processes of one job, and are never stored."""
    return pa.table([[pickle.dumps(result)]], schema=RESULT_SCHEMA)


def collect_results(rows: DataFrame) -> list[Any]:
    return [pickle.loads(row[0]) for row in rows.collect()]


def split_into_runs(
    batches: Iterable[pa.RecordBatch], *columns: str
) -> Iterator[tuple[tuple[int, ...], pa.RecordBatch]]:
    """Cuts batches wherever the columns' values change, for `itertools.groupby` to gather."""
    for batch in batches:
        values = np.stack([batch[name].to_numpy() for name in columns], axis=1)
        edges = [0, *(np.flatnonzero((values[1:] != values[:-1]).any(axis=1)) + 1), len(batch)]
        for start, stop in pairwise(edges) if len(batch) else ():
            yield tuple(values[start].tolist()), batch[start:stop]


class _Union(AccumulatorParam[dict[Any, Any]]):
    def zero(self, value: dict[Any, Any]) -> dict[Any, Any]:
        return {}

    def addInPlace(self, ours: dict[Any, Any], theirs: dict[Any, Any]) -> dict[Any, Any]:
        ours.update(theirs)
        return ours


def dict_accumulator(spark: SparkSession) -> Accumulator[dict[Any, Any]]:
    """Notes from tasks, by key, so that a task that runs twice counts once."""
    return spark.sparkContext.accumulator({}, _Union())
