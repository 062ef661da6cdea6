"""A window of row groups, held so that a batch of any of its rows is quick to take.

Shuffling column by column would miss the cache once for each value. So the reader's threads lay the numbers, and the
ids of the fields that have at most one, side by side for each row, and a batch takes each row in one or two misses.
"""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from features.columns.ragged import as_array
from features.config.feature_set import FeatureSet
from features.runtime.compiled import compiled
from features.zch.layout import U64
from trainer.batch.bags import Bags
from trainer.batch.columns import KeyMaps, has_weights, number_widths, outside_table_error, read_bags, read_numbers
from trainer.batch.packed_batch import PackedBatch
from trainer.data.plan import concatenate
from trainer.kernels.prefetch import PREFETCH_DISTANCE, prefetch

NO_ID = -1
TILE = 64
"""Rows that are turned from columns to rows, or back, at a time. They stay in the nearest cache."""


class Form:
    """What all pools of one reading have in common. `listed` are the fields that are lists on any of its days."""

    def __init__(self, features: FeatureSet, maps: KeyMaps, listed: Collection[str], others: Sequence[str]) -> None:
        self.features, self.maps, self.others = features, maps, list(others)
        self.fields = features.sparse_features
        weighted = [name for name in self.fields if has_weights(features.features[name])]
        self.weighted = bool(weighted)
        stepped = [name for name in self.fields if features.features[name].stepped]
        self.stepped, self.lists = (
            bool(stepped),
            [name for name in self.fields if name in {*listed, *weighted, *stepped}],
        )
        self.singles = [name for name in self.fields if name not in self.lists]
        self.single_places = np.array([self.fields.index(name) for name in self.singles], np.int64)
        self.list_places = [self.fields.index(name) for name in self.lists]
        self.heights = np.array([features.features[name].table_rows for name in self.singles], np.int64)
        self.id_type = np.int32 if max(features.table_heights().values(), default=0) < 2**31 else np.int64
        self.numbers = {name: feature for name, feature in features.stored.items() if feature.width}
        self.width = sum(number_widths(features).values())
        self._owners = {name: maps.get(features.table_of(name)) for name in self.fields}

    def bags(self, table: pa.Table, name: str) -> Bags:
        return read_bags(table, name, self.features.features[name], self._owners[name])

    def single_ids(self, table: pa.Table, name: str) -> np.ndarray:
        """Unchecked if every row has one, and else `NO_ID` for none."""
        if self._owners[name] is None and not (column := table[name]).null_count:
            return np.asarray(as_array(column).to_numpy())
        bags, ids = self.bags(table, name), np.full(len(table), NO_ID)
        ids[bags.offsets[1:] > bags.offsets[:-1]] = bags.ids
        return ids

    def lowest_ids(self, table: pa.Table) -> np.ndarray:
        checked = (self._owners[name] is not None or table[name].null_count for name in self.singles)
        return np.array([NO_ID if each else 0 for each in checked])


@dataclass(frozen=True)
class Filled:
    """What a row group has put into a pool: its places there, and the columns that do not lie by rows."""

    places: range
    lists: list[Bags]
    others: pa.Table


@dataclass(frozen=True)
class Contents:
    """A pool's rows in their order, as one process hands them to another."""

    singles: np.ndarray
    dense: np.ndarray
    lists: list[Bags]
    others: pa.Table


class Pool:
    """Any threads `fill` it, each its own places. Once it is sealed, batches are taken from it."""

    def __init__(self, form: Form, capacity: int) -> None:
        self.form, self._capacity, self._lock = form, capacity, threading.Lock()
        self._arrays: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def _by_rows(self) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:  # a pool takes no memory until it is first filled
            form, rows = self.form, self._capacity
            self._arrays = self._arrays or (
                np.empty((rows, len(form.singles)), form.id_type),
                np.empty((rows, form.width), np.float32),
            )
            return self._arrays

    def fill(self, first: int, table: pa.Table) -> Filled:
        form, (singles, dense), own = self.form, self._by_rows, slice(first, first + len(table))
        if form.singles:
            columns = np.stack([form.single_ids(table, name) for name in form.singles])
            if (bad := _lay_ids(columns, form.lowest_ids(table), form.heights, singles[own])) >= 0:
                raise outside_table_error(form.singles[bad])
        if form.width:
            _lay(np.vstack([read_numbers(table[name], each).T for name, each in form.numbers.items()]), dense[own])
        lists = (form.bags(table, name) for name in form.lists)
        narrow = [replace(each, ids=each.ids.astype(form.id_type)) for each in lists]
        return Filled(range(own.start, own.stop), narrow, table.select(form.others))

    def seal(self, filled: Sequence[Filled], order: np.ndarray | None) -> None:
        """`order` numbers the filled rows, one row group after another."""
        places = np.concatenate([np.arange(each.places.start, each.places.stop) for each in filled])
        self._order = np.arange(len(places)) if order is None else order
        self._places = self._order if len(places) == self._capacity else places[self._order]
        self._lists = [Bags.concat(own) for own in zip(*(each.lists for each in filled), strict=True)]
        others = concatenate([each.others for each in filled])
        self.others = others if order is None or not others.num_columns else others.combine_chunks().take(order)

    def contents(self) -> Contents:
        singles, dense = (own[self._places] for own in self._by_rows)
        return Contents(singles, dense, [bags.take(self._order) for bags in self._lists], self.others)

    @classmethod
    def of(cls, form: Form, contents: Contents) -> "Pool":
        pool = cls(form, rows := len(contents.dense))
        pool._arrays, pool._lists, pool.others = (contents.singles, contents.dense), contents.lists, contents.others
        pool._order = pool._places = np.arange(rows)
        return pool

    def release(self) -> None:
        self._arrays, self._lists, self.others = None, [], self.others.schema.empty_table()
        self._order = self._places = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self._order)

    def costs(self) -> np.ndarray:
        """How many ids each row has."""
        singles = np.count_nonzero(self._by_rows[0] != NO_ID, axis=1)[self._places]
        return sum((np.diff(bags.offsets)[self._order] for bags in self._lists), singles)

    def take(self, own: slice) -> PackedBatch:
        form, (singles, dense), places, order = self.form, self._by_rows, self._places[own], self._order[own]
        rows, fields = len(places), len(form.fields)
        chosen, numbers, lacking = _gather(singles, dense, places)
        if not (lacking or form.lists):
            return PackedBatch(form.fields, chosen.ravel(), np.arange(fields * rows + 1), None, numbers)

        offsets, starts = np.empty(fields * rows + 1, np.int64), []
        for field, bags in zip(form.list_places, self._lists, strict=True):
            starts.append(_count_lists(bags.offsets, order, offsets[field * rows + 1 :]))
        ids = _place_singles(chosen, form.single_places, offsets)
        weights = np.ones(len(ids), np.float32) if form.weighted else None
        steps = np.zeros(len(ids), np.int32) if form.stepped else None
        for field, bags, own_starts in zip(form.list_places, self._lists, starts, strict=True):
            for values, out in ((bags.ids, ids), (bags.weights, weights), (bags.steps, steps)):
                if values is not None:
                    _copy_lists(values, own_starts, offsets[field * rows :], out)
        return PackedBatch(form.fields, ids, offsets, weights, numbers, steps)


@compiled
def _lay(columns: np.ndarray, by_rows: np.ndarray) -> None:
    for first in range(0, len(by_rows), TILE):
        tile = by_rows[first : first + TILE]
        for column in range(len(columns)):
            own = columns[column, first:]
            for row in range(len(tile)):
                tile[row, column] = own[row]


@compiled
def _lay_ids(columns: np.ndarray, lowest: np.ndarray, heights: np.ndarray, by_rows: np.ndarray) -> int:
    """Gives a column that has an id outside its table, or -1."""
    for column, height in enumerate(heights):
        own, least, bad = columns[column], lowest[column], False
        for row in range(len(own)):
            bad |= (own[row] < least) | (own[row] >= height)
        if bad:
            return column
    _lay(columns, by_rows)
    return -1


@compiled
def _gather(singles: np.ndarray, dense: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Ids [fields, rows], numbers [rows, width], and whether any id is missing."""
    fields, width = singles.shape[1], dense.shape[1]
    ids, numbers = np.empty((fields, len(places)), np.int64), np.empty((len(places), width), np.float32)
    tile, signs = np.empty((TILE, fields), singles.dtype), 0
    for first in range(0, len(places), TILE):
        own = places[first : first + TILE]
        for row in range(len(own)):
            place, soon = U64(own[row]), places[min(first + row + PREFETCH_DISTANCE, len(places) - 1)]
            prefetch(singles, soon * fields, fields)
            prefetch(dense, soon * width, width)
            for field in range(fields):
                tile[row, field] = singles[place, field]
            for column in range(width):
                numbers[U64(first + row), column] = dense[place, column]
        for field in range(fields):
            out = ids[field, first:]
            for row in range(len(own)):
                out[row] = tile[row, field]
                signs |= tile[row, field]
    return ids, numbers, signs < 0


@compiled
def _count_lists(offsets: np.ndarray, order: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Gives where each of them begins."""
    starts = np.empty(len(order), np.int64)
    for row in range(len(order)):
        prefetch(offsets, order[min(row + 2 * PREFETCH_DISTANCE, len(order) - 1)], 2)
        starts[row] = offsets[U64(order[row])]
        lengths[row] = offsets[U64(order[row] + 1)] - starts[row]
    return starts


@compiled
def _place_singles(chosen: np.ndarray, places: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Completes `offsets`, which has the lengths of the lists, and gives the ids with room for those."""
    rows = chosen.shape[1]
    for number, field in enumerate(places):
        for row in range(rows):
            offsets[field * rows + row + 1] = chosen[number, row] != NO_ID
    offsets[0] = total = 0
    for bag in range(1, len(offsets)):
        offsets[bag] = total = total + offsets[bag]
    ids = np.empty(total, np.int64)
    for number, field in enumerate(places):
        for row in range(rows):
            if chosen[number, row] != NO_ID:
                ids[offsets[field * rows + row]] = chosen[number, row]
    return ids


@compiled
def _copy_lists(values: np.ndarray, starts: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Each list from its start in `values` to its offset in `out`."""
    for row in range(len(starts)):
        soon = min(row + PREFETCH_DISTANCE, len(starts) - 1)
        prefetch(values, starts[soon], min(offsets[soon + 1] - offsets[soon], TILE))
        for place in range(offsets[row + 1] - offsets[row]):
            out[U64(offsets[row] + place)] = values[U64(starts[row] + place)]
