"""Tallies each day's items: how many events each had, and what its last one said of it."""

import pickle
from collections.abc import Iterator, Sequence
from datetime import date

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from features.columns.hashing import hash_texts
from features.columns.ragged import split_by_group, to_mask
from features.columns.times import day_to_number
from features.columns.values import to_plain_array
from features.config.catalogue import EVENT_COUNT, ITEM_KEY, LAST_ROW_ID, LAST_TIME, merge_item_counts
from features.config.pipeline import DataPipeline
from features.io.locations import Location
from features.store.chains import ChainFiles
from features.store.manifest import CatalogueRecord
from spark_jobs.ingest.row_chunks import RowChunk
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import DayPayloads, process_by_unit

FIRST_UNIT = -2
"""Among the fused pass's results, the catalogue's parts count down from here."""


def item_tallies(pipeline: DataPipeline, rows: RowChunk, columns: Sequence[str]) -> list[tuple[int, int, bytes]]:
    """A chunk's contributions. `columns` has the ids first."""
    if not (spec := pipeline.catalogue):
        return []
    column = rows.evaluation.computed(spec.item).column
    column.refuse_rows(column.ids().lengths > 1, "hold several items", "A catalogue needs one item a row.")
    ids = column.id()
    keys, days = hash_texts(ids), rows.place["day"].to_numpy().astype(np.int64)
    own = {
        ITEM_KEY: keys,
        EVENT_COUNT: np.ones(len(ids), np.int64),
        LAST_TIME: rows.place["time"],
        LAST_ROW_ID: rows.ids,
    }
    table = pa.table(
        own | {columns[0]: ids} | {name: to_plain_array(rows.evaluation.raw[name]) for name in columns[1:]}
    )
    named = np.flatnonzero(to_mask(ids.is_valid()))
    return [
        (FIRST_UNIT - group % spec.parts, group // spec.parts, pickle.dumps(merge_item_counts([table.take(members)])))
        for group, members in split_by_group(named, days[named] * spec.parts + keys[named] % spec.parts)
    ]


def build_catalogues(
    pipeline: DataPipeline, output: DataFrame, columns: list[str], days: list[date], root: Location, run: str
) -> dict[date, CatalogueRecord]:
    if not (spec := pipeline.catalogue):
        return {}
    files = ChainFiles(root / "catalogue" / spec.item)
    files.folder.make_folder()

    def write(part: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        sizes = dict.fromkeys(days, 0)
        for day in days:
            if tallies := list(map(pickle.loads, payloads(day))):
                files.write_link(f"{day}-{run}", part, tally := merge_item_counts(tallies))
                sizes[day] = len(tally)
        yield tasks.pickle_result((part, sizes))

    own = output.where(
        (F.col("unit") <= FIRST_UNIT) & F.col("day").between(day_to_number(days[0]), day_to_number(days[-1]))
    )
    parts = own.withColumn("unit", (FIRST_UNIT - F.col("unit")).cast("int"))
    written = dict(tasks.collect_results(process_by_unit(parts, spec.parts, spec.parts, write, tasks.RESULT_SCHEMA)))
    return {
        day: CatalogueRecord(
            item=spec.item,
            columns=columns,
            name=f"{day}-{run}",
            items=[written[part][day] for part in range(spec.parts)],
        )
        for day in days
    }
