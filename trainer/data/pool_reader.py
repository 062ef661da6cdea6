"""Filters the row groups of an epoch's windows and reads them into pools, in this process or as a remote reader."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest

import pyarrow as pa

from features.store.manifest import ROW_ID
from features.store.store import Store
from trainer.config.segments import ReadOrder, Segment, Split
from trainer.data import reader
from trainer.data.pool import FilledGroup, PoolContents, PoolLayout, RowPool
from trainer.data.read_plan import RowGroup, Window
from trainer.data.splits import SplitAssignment, uniform_by_row_id


@dataclass(frozen=True)
class RowFilter:
    """Keeps the rows in a segment's part of its split, and downsamples the negatives of `label` or drops them all."""

    label: str
    positives_only: bool
    order: ReadOrder
    assignments: Mapping[Split, SplitAssignment]

    def apply(self, segment: Segment, table: pa.Table) -> pa.Table:
        """Returns the rows to keep of a row group that was read for this segment."""
        if self.positives_only:
            table = table.filter(table[self.label].to_numpy() > 0)
        if segment.split:
            table = table.filter(self.assignments[segment.split].mask(segment.part, table[ROW_ID].to_numpy()))
        if self.order.negative_rate < 1:
            draws = uniform_by_row_id(table[ROW_ID].to_numpy(), self.order.seed, purpose=1)
            table = table.filter((draws < self.order.negative_rate) | (table[self.label].to_numpy() != 0))
        return table


@dataclass(frozen=True)
class EpochReadSpec:
    """Everything that a process needs to read any window of an epoch."""

    store: Store
    layout: PoolLayout
    columns: Sequence[str]
    row_filter: RowFilter


@dataclass(frozen=True)
class _FillTask:
    """Reads one row group into its range of a pool, on one of the reader's threads."""

    group: RowGroup
    row_filter: RowFilter
    pool: RowPool
    start: int
    """The first pool row of the group's range."""

    def read(self, store: Store, columns: Sequence[str]) -> FilledGroup:
        table = self.row_filter.apply(self.group.segment, self.group.read(store, columns))
        return self.pool.fill(self.start, table)


def read_pools(spec: EpochReadSpec, windows: Sequence[Window]) -> Generator[RowPool, None, None]:
    """Yields a sealed pool for each window.

    A shuffled pool is filled at the pace at which the one before is emptied, so that training does not wait for it
    and reading does not run far ahead.
    """
    shuffled = spec.row_filter.order.shuffled
    pools = [RowPool(spec.layout, window.stop - window.start) for window in windows]
    tasks = []
    for window, pool in zip(windows, pools, strict=True):
        start = 0
        for group in window.groups:
            tasks.append(_FillTask(group, spec.row_filter, pool, start))
            start += group.rows
    filled: list[FilledGroup] = []  # for the pool that is sealed next

    def fill_in_proportion(results: Iterator[FilledGroup], group_count: int, pool_rows: int, taken_rows: int) -> None:
        filled.extend(islice(results, group_count * taken_rows // max(1, pool_rows) - len(filled)))

    with closing(reader.read(spec.store, tasks, spec.columns)) as results:
        for window, pool, next_window in zip_longest(windows, pools, windows[1:]):
            filled.extend(islice(results, len(window.groups) - len(filled)))
            row_count = sum(len(group.pool_rows) for group in filled)
            pool.seal(filled, window.permutation(row_count) if shuffled else None)
            filled.clear()
            if shuffled and next_window:
                pool.on_rows_taken = partial(fill_in_proportion, results, len(next_window.groups), row_count)
            yield pool


def read_window(spec: EpochReadSpec, window: Window) -> PoolContents:
    """Returns one window's rows in their final order. This is the task that a remote reader runs."""
    (pool,) = read_pools(spec, [window])
    return pool.contents()
