"""Holds the rows of one shuffle window, laid out so that a batch of any of them is quick to take.

Shuffling column by column would miss the cache once for each value. So the reader's threads store the numbers, and
the ids of the *single* features (those with at most one id a row), row by row. A batch then takes each row in one or
two misses. The *list* features stay as `Bags`.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from features.columns.ragged import as_array
from features.config.feature_set import FeatureSet
from features.runtime.compiled import compiled
from features.zch.layout import U64
from trainer.batch.bags import Bags
from trainer.batch.columns import (
    KeyMaps,
    needs_bag_weights,
    number_widths,
    outside_table_error,
    read_bags,
    read_numbers,
)
from trainer.batch.packed_batch import PackedBatch
from trainer.data.read_plan import concatenate
from trainer.kernels.prefetch import PREFETCH_DISTANCE, prefetch

NO_ID = -1
TILE = 64
"""How many rows are transposed at a time, so that they stay in the L1 cache."""


class PoolLayout:
    """How the pools of one epoch arrange their columns.

    `list_columns` are stored as lists on some day. `extra_columns` are passed on beside the features.
    """

    def __init__(
        self, features: FeatureSet, maps: KeyMaps, list_columns: Collection[str], extra_columns: Sequence[str]
    ) -> None:
        self.features = features
        self.extra_columns = list(extra_columns)
        self.id_features = features.sparse_features
        weighted = [name for name in self.id_features if needs_bag_weights(features.features[name])]
        stepped = [name for name in self.id_features if features.features[name].stepped]
        self.has_weights, self.has_steps = bool(weighted), bool(stepped)
        self.lists = [name for name in self.id_features if name in {*list_columns, *weighted, *stepped}]
        self.singles = [name for name in self.id_features if name not in self.lists]
        self.list_indices = [self.id_features.index(name) for name in self.lists]
        self.single_indices = np.array([self.id_features.index(name) for name in self.singles], np.int64)
        self.single_table_rows = np.array([features.features[name].table_rows for name in self.singles], np.int64)
        self.id_dtype = np.int32 if max(features.table_heights().values(), default=0) < 2**31 else np.int64
        self.number_features = {name: feature for name, feature in features.stored.items() if feature.width}
        self.number_width = sum(number_widths(features).values())
        self._maps = {name: maps.get(features.table_of(name)) for name in self.id_features}

    def bags(self, table: pa.Table, name: str) -> Bags:
        """Returns a feature's ids, checked against its embedding table. Keys go through its map, if it has one."""
        return read_bags(table, name, self.features.features[name], self._maps[name])

    def single_ids(self, table: pa.Table, name: str) -> np.ndarray:
        """Returns a single feature's id for each row, or NO_ID. They may not have been checked yet."""
        if self._is_plain(table, name):
            return np.asarray(as_array(table[name]).to_numpy())
        bags, ids = self.bags(table, name), np.full(len(table), NO_ID)
        ids[bags.offsets[1:] > bags.offsets[:-1]] = bags.ids
        return ids

    def lowest_valid_ids(self, table: pa.Table) -> np.ndarray:
        """Returns the lower bound of each feature's `single_ids`. In a plain column, -1 is a bad id and not NO_ID."""
        return np.array([0 if self._is_plain(table, name) else NO_ID for name in self.singles])

    def _is_plain(self, table: pa.Table, name: str) -> bool:
        """Whether the column has an id for every row, and needs no map."""
        return self._maps[name] is None and not table[name].null_count


@dataclass(frozen=True)
class FilledGroup:
    """What `RowPool.fill` made of a row group: its rows in the pool's arrays, and the columns that are not in those."""

    pool_rows: range
    lists: list[Bags]
    """The ids of the features that may have several in a row."""
    extras: pa.Table
    """The requested columns that are not model inputs, such as labels."""


@dataclass(frozen=True)
class PoolContents:
    """A pool's rows in their final order, as a remote reader sends them to the trainers."""

    singles: np.ndarray
    """The ids of the features in `PoolLayout.singles`, which have one id a row."""
    numbers: np.ndarray
    lists: list[Bags]
    """The ids of the features that may have several in a row."""
    extras: pa.Table
    """The requested columns that are not model inputs, such as labels."""
    group_sizes: list[int]


class RowPool:
    """Room for `capacity` rows. Threads `fill` separate ranges of it; after `seal`, batches are taken from it."""

    def __init__(self, layout: PoolLayout, capacity: int) -> None:
        self.layout = layout
        self.on_progress: Callable[[float], None] = lambda _: None
        """The consumer calls it after each batch with the share of the rows taken so far, which paces reading ahead."""
        self.group_sizes: list[int] = []
        """How many rows each of its row groups has given."""
        self._capacity = capacity
        self._lock = threading.Lock()
        self._arrays: tuple[np.ndarray, np.ndarray] | None = None

    def _row_major(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns ids [capacity, singles] and numbers [capacity, width], which take no memory until the first call."""
        with self._lock:
            self._arrays = self._arrays or (
                np.empty((self._capacity, len(self.layout.singles)), self.layout.id_dtype),
                np.empty((self._capacity, self.layout.number_width), np.float32),
            )
            return self._arrays

    def fill(self, start: int, table: pa.Table) -> FilledGroup:
        """Writes a row group from the pool's row `start` on. Raises if an id is outside its embedding table."""
        layout, stop = self.layout, start + len(table)
        singles, numbers = self._row_major()
        if layout.singles:
            columns = np.stack([layout.single_ids(table, name) for name in layout.singles])
            bad_column = _column_out_of_range(columns, layout.lowest_valid_ids(table), layout.single_table_rows)
            if bad_column >= 0:
                raise outside_table_error(layout.singles[bad_column])
            _transpose(columns, singles[start:stop])
        if layout.number_width:
            by_feature = [read_numbers(table[name], feature).T for name, feature in layout.number_features.items()]
            _transpose(np.vstack(by_feature), numbers[start:stop])
        lists = (layout.bags(table, name) for name in layout.lists)
        narrowed = [replace(bags, ids=bags.ids.astype(layout.id_dtype)) for bags in lists]
        return FilledGroup(range(start, stop), narrowed, table.select(layout.extra_columns))

    def seal(self, groups: Sequence[FilledGroup], order: np.ndarray | None) -> None:
        """Fixes the order of the rows. `order` is a permutation of the groups' rows, numbered end to end."""
        filled_rows = np.concatenate([np.arange(group.pool_rows.start, group.pool_rows.stop) for group in groups])
        # `_order` indexes the lists. The arrays have gaps where rows were filtered out, so `_pool_rows` indexes those.
        self._order = np.arange(len(filled_rows)) if order is None else order
        self._pool_rows = self._order if len(filled_rows) == self._capacity else filled_rows[self._order]
        self._lists = [Bags.concat(parts) for parts in zip(*(group.lists for group in groups), strict=True)]
        self.group_sizes = [len(group.pool_rows) for group in groups]
        extras = concatenate([group.extras for group in groups]).combine_chunks()
        self.extras = extras if order is None or not extras.num_columns else extras.take(order)

    def contents(self) -> PoolContents:
        """Returns a sealed pool's rows, for another process."""
        singles, numbers = (array[self._pool_rows] for array in self._row_major())
        return PoolContents(
            singles, numbers, [bags.take(self._order) for bags in self._lists], self.extras, self.group_sizes
        )

    @classmethod
    def from_contents(cls, layout: PoolLayout, contents: PoolContents) -> "RowPool":
        """Returns a sealed pool of the rows that another process has read."""
        pool = cls(layout, len(contents.numbers))
        pool._arrays = (contents.singles, contents.numbers)
        pool._lists, pool.extras, pool.group_sizes = contents.lists, contents.extras, contents.group_sizes
        pool._order = pool._pool_rows = np.arange(len(contents.numbers))
        return pool

    def release(self) -> None:
        """Frees its memory, as the reader refers to every pool until the epoch ends."""
        self._arrays, self._lists, self.extras = None, [], self.extras.schema.empty_table()
        self._order = self._pool_rows = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self._order)

    def id_counts(self) -> np.ndarray:
        """Returns how many ids each row has."""
        singles, _ = self._row_major()
        single_counts = np.count_nonzero(singles != NO_ID, axis=1)[self._pool_rows]
        return sum((np.diff(bags.offsets)[self._order] for bags in self._lists), single_counts)

    def take(self, rows: slice | np.ndarray) -> PackedBatch:
        """Returns the features of the rows at these places in the sealed order."""
        layout, order = self.layout, self._order[rows]
        row_count, bag_count = len(order), len(order) * len(layout.id_features)
        single_ids, numbers, any_missing = _gather_rows(*self._row_major(), self._pool_rows[rows])
        if not (any_missing or layout.lists):
            return PackedBatch(layout.id_features, single_ids.ravel(), np.arange(bag_count + 1), None, numbers)

        offsets, list_starts = np.empty(bag_count + 1, np.int64), []
        for index, bags in zip(layout.list_indices, self._lists, strict=True):
            list_starts.append(_measure_lists(bags.offsets, order, offsets[index * row_count + 1 :]))
        ids = _pack_singles(single_ids, layout.single_indices, offsets)
        weights = np.ones(len(ids), np.float32) if layout.has_weights else None
        steps = np.zeros(len(ids), np.int32) if layout.has_steps else None
        for index, bags, starts in zip(layout.list_indices, self._lists, list_starts, strict=True):
            for values, out in ((bags.ids, ids), (bags.weights, weights), (bags.steps, steps)):
                if values is not None:
                    _copy_lists(values, starts, offsets[index * row_count :], out)
        return PackedBatch(layout.id_features, ids, offsets, weights, numbers, steps)


@compiled
def _transpose(columns: np.ndarray, out: np.ndarray) -> None:
    """Writes `columns` [columns, rows] into `out` [rows, columns]."""
    for start in range(0, len(out), TILE):
        tile = out[start : start + TILE]
        for column in range(len(columns)):
            values = columns[column, start:]
            for row in range(len(tile)):
                tile[row, column] = values[row]


@compiled
def _column_out_of_range(columns: np.ndarray, lowest_ids: np.ndarray, table_rows: np.ndarray) -> int:
    """Returns the first column that has an id outside its table, or -1."""
    for column, stop in enumerate(table_rows):
        ids, lowest, is_bad = columns[column], lowest_ids[column], False
        for row in range(len(ids)):
            is_bad |= (ids[row] < lowest) | (ids[row] >= stop)
        if is_bad:
            return column
    return -1


@compiled
def _gather_rows(
    singles: np.ndarray, all_numbers: np.ndarray, pool_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns these rows' ids [singles, rows], their numbers [rows, width], and whether any id is NO_ID."""
    features, width = singles.shape[1], all_numbers.shape[1]
    ids, numbers = np.empty((features, len(pool_rows)), np.int64), np.empty((len(pool_rows), width), np.float32)
    tile, sign_bits = np.empty((TILE, features), singles.dtype), 0
    for start in range(0, len(pool_rows), TILE):
        tile_rows = pool_rows[start : start + TILE]
        for row in range(len(tile_rows)):
            source, upcoming = U64(tile_rows[row]), pool_rows[min(start + row + PREFETCH_DISTANCE, len(pool_rows) - 1)]
            prefetch(singles, upcoming * features, features)
            prefetch(all_numbers, upcoming * width, width)
            for feature in range(features):
                tile[row, feature] = singles[source, feature]
            for column in range(width):
                numbers[U64(start + row), column] = all_numbers[source, column]
        for feature in range(features):
            out = ids[feature, start:]
            for row in range(len(tile_rows)):
                out[row] = tile[row, feature]
                sign_bits |= tile[row, feature]
    return ids, numbers, sign_bits < 0


@compiled
def _measure_lists(offsets: np.ndarray, order: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Writes the length of each list in `order` into `lengths`, and returns where each starts."""
    starts = np.empty(len(order), np.int64)
    for row in range(len(order)):
        prefetch(offsets, order[min(row + 2 * PREFETCH_DISTANCE, len(order) - 1)], 2)
        starts[row] = offsets[U64(order[row])]
        lengths[row] = offsets[U64(order[row] + 1)] - starts[row]
    return starts


@compiled
def _pack_singles(single_ids: np.ndarray, feature_indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Turns `offsets`, which so far has the lists' lengths, into the batch's offsets.

    Returns the batch's ids, with the singles written and room left for the lists.
    """
    rows = single_ids.shape[1]
    for single, feature in enumerate(feature_indices):
        for row in range(rows):
            offsets[feature * rows + row + 1] = single_ids[single, row] != NO_ID
    offsets[0] = total = 0
    for bag in range(1, len(offsets)):
        offsets[bag] = total = total + offsets[bag]
    ids = np.empty(total, np.int64)
    for single, feature in enumerate(feature_indices):
        for row in range(rows):
            if single_ids[single, row] != NO_ID:
                ids[offsets[feature * rows + row]] = single_ids[single, row]
    return ids


@compiled
def _copy_lists(values: np.ndarray, starts: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Copies each list from its start in `values` to its offset in `out`."""
    for row in range(len(starts)):
        upcoming = min(row + PREFETCH_DISTANCE, len(starts) - 1)
        prefetch(values, starts[upcoming], min(offsets[upcoming + 1] - offsets[upcoming], TILE))
        for index in range(offsets[row + 1] - offsets[row]):
            out[U64(offsets[row] + index)] = values[U64(starts[row] + index)]
