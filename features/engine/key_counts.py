"""Counts the keys in a day's rows, which is all that updating a ZCH table's map needs of them."""

from datetime import date

import numpy as np
import pyarrow as pa

from features.columns.days import day_span
from features.columns.ragged import Ragged
from features.config.pipeline import DataPipeline
from features.store.manifest import TIME_COLUMN
from features.zch.counts import aggregate_counts, merge_counts


def count_keys(pipeline: DataPipeline, table: str, rows: pa.RecordBatch | pa.Table, day: date) -> np.ndarray:
    """Returns a record for each distinct key of a ZCH table in stored rows: how often and when it was seen."""
    # A stray clock must not keep an id young for years, so a time counts as within its partition's day.
    start, stop = day_span(day, pipeline.source.timezone)
    times = np.clip(rows[TIME_COLUMN].cast(pa.int64()).to_numpy(), start, stop - 1)
    counts = []
    for name in pipeline.counted_features(table):
        keys = Ragged.leaves(rows[pipeline.features[name].column(name)])
        ones = np.ones(len(keys.values), np.int64)
        counts.append(aggregate_counts(keys.values.to_numpy(), ones, np.repeat(times, keys.lengths)))
    return merge_counts(counts) if len(counts) > 1 else counts[0]
