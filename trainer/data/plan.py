"""Which stored rows are read, and in which order. The order depends on the data and the seed alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import groupby

import numpy as np
import pyarrow as pa

from features.columns.ragged import is_list, lengths_to_offsets, with_list_columns
from features.config.feature_set import FeatureSet
from features.engine.feature_engine import row_of_missing_values, with_constant_columns
from features.store.manifest import ROW_ID, TIME, DataFile, Manifest
from features.store.store import Store
from trainer.config.sections.train import TrainSpec
from trainer.config.segments import DUE_COLUMN_PREFIX, ReadOrder, Segment, TrainingPhase
from trainer.data.delayed_labels import Maturing, maturing, reached

SHUFFLE_ROWS = 2**20
"""Row groups are shuffled, and then the rows within windows of about this many."""


def places(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    return table[TIME].cast(pa.int64()).to_numpy(), table[ROW_ID].to_numpy()


@dataclass(frozen=True)
class RowGroup:
    segment: Segment
    file: DataFile
    number: int
    missing: pa.Table | None = None
    """A row for the features that began after its day."""
    maturing: Maturing | None = None

    @property
    def day(self) -> date:
        return self.maturing.day if self.maturing else self.segment.day

    @property
    def rows(self) -> int:
        """As stored."""
        return self.file.row_groups[self.number]

    def read(self, store: Store, columns: Sequence[str]) -> pa.Table:
        start, stop, due = self.segment.start, self.segment.stop, self.maturing
        absent = [*(self.missing.column_names if self.missing else ()), *(due.closings if due else ())]
        needed = dict.fromkeys([*columns, *((TIME, ROW_ID) if start or stop or due else ())])
        table = store.read_row_group(self.day, self.file, self.number, [name for name in needed if name not in absent])
        table = with_constant_columns(table, self.missing) if self.missing else table
        if due:
            for name, marks in (found := due.marks(self.segment, *places(table))).items():
                table = table.append_column(name, pa.array(marks))
            return table.select(columns).filter(np.any(list(found.values()), axis=0))
        table = table.filter(reached(*places(table), start)) if start else table
        table = table.filter(~reached(*places(table), stop)) if stop else table
        return table.select(columns)


def row_groups(
    segments: Iterable[Segment],
    manifests: Mapping[date, Manifest],
    features: FeatureSet | None = None,
    columns: Sequence[str] = (),
) -> list[RowGroup]:
    """If `columns` has marks for tasks that wait, they are the groups with rows that are due in these segments."""
    dues = [name for name in columns if name.startswith(DUE_COLUMN_PREFIX)]

    @cache
    def missing(day: date) -> pa.Table | None:
        names = [name for name in features.absent_on(day) if name in features.stored] if features else []
        return row_of_missing_values(features, names) if features and names else None

    return [
        RowGroup(segment, file, number, missing((due or segment).day), due)
        for segment in segments
        for due in (maturing(segment, manifests, dues) if dues else [None])
        for file in manifests[(due or segment).day].files
        for number in range(len(file.row_groups))
    ]


def order_of(settings: TrainSpec, mixed: bool = False) -> ReadOrder:
    """A day's rows are `mixed` if they are for different tasks, or each task would forget while the others learn."""
    return ReadOrder(settings.seed, settings.shuffled or mixed, settings.shuffle_days, settings.negative_rate)


def stretches(
    segments: list[Segment], manifests: Mapping[date, Manifest], settings: TrainSpec, mixed: bool = False
) -> list[TrainingPhase]:
    """In date order each day is a stretch, with its own map. Shuffled or repeated, all days are one."""
    together = settings.shuffled or settings.epochs > 1 or settings.split
    return [
        TrainingPhase(
            own,
            [manifests[segment.day].content_fingerprint for segment in own],
            order_of(settings, mixed),
            settings.epochs,
        )
        for own in ([segments] if together and segments else [[segment] for segment in segments])
    ]


@dataclass(frozen=True)
class Window:
    """Row groups whose rows are mixed, and the positions that those take in the epoch."""

    groups: list[RowGroup]
    start: int
    stop: int
    seed: tuple[int, ...]

    def permutation(self, rows: int) -> np.ndarray:
        return np.random.default_rng([*self.seed, self.start]).permutation(rows)


def windows(groups: Sequence[RowGroup], order: ReadOrder, epoch: int) -> list[Window]:
    if not groups:
        return []
    first = groups[0].segment.day
    seed, found, start = (order.seed, first.toordinal(), epoch), list[Window](), 0
    rng = np.random.default_rng([*seed, 2**63])
    for _, of_days in groupby(
        groups, key=lambda group: (group.segment.day - first).days // (order.window_days or 10**7)
    ):
        left = list(of_days)
        left = [left[number] for number in rng.permutation(len(left))] if order.shuffled else left
        own, rows = list[RowGroup](), 0
        for group in left:
            own, rows = [*own, group], rows + group.rows
            if rows >= SHUFFLE_ROWS or not order.shuffled or group is left[-1]:
                found.append(Window(own, start, start + rows, seed))
                own, rows, start = [], 0, start + rows
    return found


def batch_ends(rows: int, size: int, most_cost: int | None, costs: Callable[[], np.ndarray]) -> list[int]:
    """Where each whole batch of these rows ends. Those that are left may yet be joined by more.

    A batch takes rows until it has `size` or would pass `most_cost`, and at least one. So where one begins decides
    where it ends, wherever reading began.
    """
    if not most_cost:
        return list(range(size, rows + 1, size))
    so_far, edges = lengths_to_offsets(costs()), [0]
    while True:
        affordable = int(np.searchsorted(so_far, so_far[edges[-1]] + most_cost, "right")) - 1
        if (stop := min(edges[-1] + size, max(affordable, edges[-1] + 1))) >= rows:
            return edges[1:]
        edges.append(stop)


def concatenate(tables: list[pa.Table]) -> pa.Table:
    """A feature may be a plain column on one day and a list column on another."""
    listed = {field.name for table in tables for field in table.schema if is_list(field.type)}
    return pa.concat_tables([with_list_columns(table, listed) for table in tables])
