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
from trainer.data.read_plan import PoolPlan, RowGroup
from trainer.data.splits import SplitAssignment, uniform_by_row_id


@dataclass(frozen=True)
class RowFilter:
    """Keeps the rows in a segment's part of its split, and downsamples the negatives of `label` or drops them all."""

    label: str
    positives_only: bool
    order: ReadOrder
    assignments: Mapping[Split, SplitAssignment]

    def may_drop_rows(self, group: RowGroup) -> bool:
        """Returns whether the group may give fewer rows than it stores."""
        segment = group.segment
        takes_part_of_day = segment.start or segment.stop or segment.split or group.due
        return bool(takes_part_of_day or self.positives_only or self.order.negative_rate < 1)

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


def read_pools(spec: EpochReadSpec, plans: Sequence[PoolPlan]) -> Generator[RowPool, None, None]:
    """Yields a sealed pool for each plan.

    A pool is filled at the pace at which the one before is emptied, so that training does not wait for it and reading
    does not run far ahead.
    """
    pools = [RowPool(spec.layout, sum(group.rows for group in plan.groups)) for plan in plans]
    tasks = []
    for plan, pool in zip(plans, pools, strict=True):
        start = 0
        for group in plan.groups:
            tasks.append(_FillTask(group, spec.row_filter, pool, start))
            start += group.rows
    filled: list[FilledGroup] = []  # for the pool that is sealed next

    def fill_in_proportion(results: Iterator[FilledGroup], group_count: int, share: float) -> None:
        filled.extend(islice(results, int(group_count * share) - len(filled)))

    with closing(reader.read(spec.store, tasks, spec.columns)) as results:
        for plan, pool, next_plan in zip_longest(plans, pools, plans[1:]):
            filled.extend(islice(results, len(plan.groups) - len(filled)))
            pool.seal(filled, plan.permutation([len(group.pool_rows) for group in filled]))
            filled.clear()
            if next_plan and len(next_plan.groups) > 1:
                pool.on_progress = partial(fill_in_proportion, results, len(next_plan.groups))
            yield pool


def read_pool_contents(spec: EpochReadSpec, plan: PoolPlan) -> PoolContents:
    """Returns one pool's rows in their final order. This is the task that a remote reader runs."""
    (pool,) = read_pools(spec, [plan])
    return pool.contents()
