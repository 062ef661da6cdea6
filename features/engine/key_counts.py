"""What a day's rows tell a ZCH table's map."""

from datetime import date

import numpy as np
import pyarrow as pa

from features.columns.days import day_span
from features.columns.ragged import Ragged
from features.config.pipeline import DataPipeline
from features.store.manifest import TIME
from features.zch.counts import aggregate_counts, merge_counts


def count_keys(pipeline: DataPipeline, table: str, rows: pa.RecordBatch | pa.Table, day: date) -> np.ndarray:
    # A stray clock must not keep an id young for years, so a time counts as within its partition's day.
    start, stop = day_span(day, pipeline.source.timezone)
    seen = np.clip(rows[TIME].cast(pa.int64()).to_numpy(), start, stop - 1)
    columns = [Ragged.leaves(rows[pipeline.features[name].column(name)]) for name in pipeline.counted(table)]
    tallies = [
        aggregate_counts(k.values.to_numpy(), np.ones(len(k.values), np.int64), np.repeat(seen, k.lengths))
        for k in columns
    ]
    return merge_counts(tallies) if len(tallies) > 1 else tallies[0]
