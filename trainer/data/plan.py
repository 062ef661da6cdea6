"""Which stored rows are read, and in which order. The order depends on the data and the seed alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache

import numpy as np
import pyarrow as pa

from features.evaluation import missing_row
from features.feature_set import FeatureSet
from features.ragged import is_list, with_lists
from features.store import Store
from features.store.manifest import ROW_ID, TIME, DataFile, Manifest
from trainer.segments import Cut, Segment

SHUFFLE_ROWS = 2**20
"""Row groups are shuffled, and then the rows within windows of about this many."""


def places(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    return table[TIME].cast(pa.int64()).to_numpy(), table[ROW_ID].to_numpy()


def reached(table: pa.Table, cut: Cut) -> np.ndarray:
    times, ids = places(table)
    return (times > cut[0]) | ((times == cut[0]) & (ids >= cut[1]))


@dataclass(frozen=True)
class RowGroup:
    segment: Segment
    file: DataFile
    number: int
    missing: pa.Table | None = None
    """A row for the features that began after its day."""

    def read(self, store: Store, columns: Sequence[str]) -> pa.Table:
        day, start, stop = self.segment.day, self.segment.start, self.segment.stop
        absent = self.missing.column_names if self.missing else []
        needed = dict.fromkeys([*columns, *((TIME, ROW_ID) if start or stop else ())])
        table = store.read_row_group(day, self.file, self.number, [name for name in needed if name not in absent])
        for name, column in zip(absent, self.missing.columns if self.missing else [], strict=True):
            table = table.append_column(name, column.take(np.zeros(len(table), np.int64)))
        table = table.filter(reached(table, start)) if start else table
        table = table.filter(~reached(table, stop)) if stop else table
        return table.select(columns)


def row_groups(
    segments: Iterable[Segment], manifests: Mapping[date, Manifest], features: FeatureSet | None = None
) -> list[RowGroup]:
    @cache
    def missing(day: date) -> pa.Table | None:
        names = [name for name in features.absent_on(day) if name in features.stored] if features else []
        return missing_row(features, names) if features and names else None

    return [
        RowGroup(segment, file, number, missing(segment.day))
        for segment in segments
        for file in manifests[segment.day].files
        for number in range(len(file.row_groups))
    ]


def count_rows(segments: Iterable[Segment], manifests: Mapping[date, Manifest], store: Store) -> int:
    return sum(
        len(group.read(store, [ROW_ID]))
        if group.segment.start or group.segment.stop
        else group.file.row_groups[group.number]
        for group in row_groups(segments, manifests)
    )


def regrouped(
    tables: Iterable[pa.Table], least: int, multiple: int, rng: np.random.Generator | None
) -> Iterator[pa.Table]:
    """The same rows in tables of whole batches, all but the last. With `rng`, shuffled `least` or more at a time."""

    def gathered(held: list[pa.Table]) -> pa.Table:
        table = concatenate(held)
        return table.take(rng.permutation(len(table))) if rng else table

    held, rows = list[pa.Table](), 0
    for table in tables:
        held.append(table)
        rows += len(table)
        if rows >= max(least, multiple):
            table = gathered(held)
            yield table[: rows - rows % multiple]
            held, rows = [table[rows - rows % multiple :]], rows % multiple
    if rows:
        yield gathered(held)


def concatenate(tables: list[pa.Table]) -> pa.Table:
    """A feature may be a plain column on one day and a list column on another."""
    listed = {field.name for table in tables for field in table.schema if is_list(field.type)}
    return pa.concat_tables([with_lists(table, listed) for table in tables])
