"""The keys of point-in-time features that are by an id and more. The store has only hashes, so the source is read."""

from collections.abc import Iterator, Sequence
from datetime import date

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from features.columns.hashing import NO_KEY, hash_ids
from features.columns.times import Days
from features.columns.values import Column
from features.config.pipeline import DataPipeline
from features.engine.outcome_reader import EVENTS_PREFIX, OutcomeReader
from features.io.listing import FileSplit, split_files
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.ingest.row_chunks import RowChunk, map_selected_rows
from spark_jobs.planning.build_plan import PassPlan, days_between, files_for_days
from spark_jobs.runtime import tasks


def joint_keys(
    spark: SparkSession,
    inputs: JobInputs,
    pipeline: DataPipeline,
    name: str,
    column: str,
    ids: np.ndarray,
    days: Sequence[date],
) -> tuple[np.ndarray, list[date]]:
    """Those of one feature on these days; and the days of them that the source no longer has."""
    since, found = pipeline.features[name].since or date.min, [np.empty(0, np.int64)]
    pipeline, days = pipeline.on(since), [day for day in days if day >= since]
    if outcome := pipeline.outcome_of(name):
        files = inputs.files[f"outcomes.{outcome}"]
        every, others = (OutcomeReader.open(pipeline, outcome, [name], files, own) for own in ({}, {column: ids}))

        def of_outcomes(_: int, split: FileSplit) -> Iterator[pa.Table]:
            yield tasks.pickle_result(np.setdiff1d(_keys_in(every, split, name), _keys_in(others, split, name)))

        found += tasks.collect_results(
            tasks.map_items(spark, split_files(files), len(files), of_outcomes, tasks.RESULT_SCHEMA)
        )
    if not days or pipeline.past[name].of:
        return np.unique(np.concatenate(found)), []

    def of_events(rows: RowChunk) -> pa.Table:
        theirs = np.isin(hash_ids(Column.of(rows.evaluation.raw, column).id()), ids)
        return tasks.pickle_result(np.setdiff1d(rows.evaluation.keys(name)[theirs], [NO_KEY]))

    span, done = Days(days[0], days[-1]), frozenset(days_between(days[0], days[-1])).difference(days)
    schedule = PassPlan(span, files_for_days(pipeline, span, inputs.files["source"], done), done)
    if not schedule.files:
        return np.unique(np.concatenate(found)), days
    events, sides = inputs.open(pipeline, schedule)
    selection = inputs.select(spark, pipeline, schedule, sides, events, None)
    found += tasks.collect_results(map_selected_rows(pipeline, selection, of_events, tasks.RESULT_SCHEMA))
    return np.unique(np.concatenate(found)), [day for day in days if not selection.source_rows()[day]]


def _keys_in(reader: OutcomeReader, split: FileSplit, name: str) -> np.ndarray:
    keys = (pa.Table.from_struct_array(rows[EVENTS_PREFIX + name])["key"].to_numpy() for rows in reader.read(split))
    return np.concatenate([np.empty(0, np.int64), *keys])
