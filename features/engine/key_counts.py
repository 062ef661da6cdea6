"""Counts the keys in a day's rows. These counts are the input for updating a ZCH table's map."""

from datetime import date

import numpy as np
import pyarrow as pa

from features.columns.days import day_span
from features.columns.ragged import Ragged
from features.config.pipeline import DataPipeline
from features.store.manifest import TIME_COLUMN
from features.zch.counts import aggregate_counts, merge_counts


def count_keys(pipeline: DataPipeline, table: str, rows: pa.RecordBatch | pa.Table, day: date) -> np.ndarray:
    """Returns a KEY_COUNT record for each distinct key of a ZCH table in a day's stored rows."""
    # A time is clipped to its partition's day, so that a wrong clock cannot protect an id from eviction for years.
    start, stop = day_span(day, pipeline.source.timezone)
    times = np.clip(rows[TIME_COLUMN].cast(pa.int64()).to_numpy(), start, stop - 1)
    counts = []
    for name in pipeline.counted_features(table):
        keys = Ragged.leaves(rows[pipeline.features[name].column(name)])
        ones = np.ones(len(keys.values), np.int64)
        counts.append(aggregate_counts(keys.values.to_numpy(), ones, np.repeat(times, keys.lengths)))
    return merge_counts(counts) if len(counts) > 1 else counts[0]
