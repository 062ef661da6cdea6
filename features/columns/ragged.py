"""A column in which each row holds any number of values."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_mask(mask: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A boolean Arrow array for numpy, null being false."""
    return as_array(mask).fill_null(False).to_numpy(zero_copy_only=False)


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every place of the runs with these starts and lengths, end to end."""
    offsets = lengths_to_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def fast_isin(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, whose every call costs too much for short arrays."""
    others = np.sort(others)
    return others.searchsorted(values, "right") > others.searchsorted(values)


def split_by_group(items: np.ndarray, groups: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """The items of each group, in their order."""
    if len(groups) and groups.min() == groups.max():
        return [(groups[0].item(), items.copy())]
    order = np.argsort(groups, kind="stable")
    distinct, starts = np.unique(groups[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(items[order], starts[1:]), strict=False))


@dataclass(frozen=True)
class Ragged:
    """`[[a, b], [], [c]]` is `values=[a, b, c]` and `lengths=[2, 0, 1]`.

    `listed` tells a list column from a plain one, whose rows hold one value, or none where they are null.
    """

    values: pa.Array
    lengths: np.ndarray
    listed: bool

    @classmethod
    def of(cls, column: pa.Array | pa.ChunkedArray) -> "Ragged":
        """Nulls inside lists are kept; a null row has no values."""
        column = as_array(column)
        if is_list(column.type):
            return cls(column.flatten(), pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64), True)
        if not column.null_count:
            return cls(column, np.ones(len(column), np.int64), False)
        return cls(column.drop_null(), to_mask(column.is_valid()).astype(np.int64), False)

    @classmethod
    def leaves(cls, column: pa.Array | pa.ChunkedArray) -> "Ragged":
        """Each row's values through any depth of lists, without nulls."""
        cells = cls.of(column)
        while is_list(cells.values.type):
            inner = cls.of(cells.values)
            cells = cls(inner.values, np.diff(inner.offsets[cells.offsets]), True)
        return cells.drop_null()

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def offsets(self) -> np.ndarray:
        return lengths_to_offsets(self.lengths)

    @property
    def parents(self) -> np.ndarray:
        """The row of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """The place of each value within its row."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def holding(self, values: pa.Array | np.ndarray) -> "Ragged":
        """The same shape, with other values."""
        return Ragged(pa.array(values) if isinstance(values, np.ndarray) else values, self.lengths, self.listed)

    def keep(self, mask: np.ndarray) -> "Ragged":
        if mask.all():
            return self
        return Ragged(self.values.filter(mask), np.diff(lengths_to_offsets(mask)[self.offsets]), self.listed)

    def drop_null(self) -> "Ragged":
        return self.keep(to_mask(self.values.is_valid())) if self.values.null_count else self

    def fill_empty(self, filler: pa.Array) -> "Ragged":
        """Gives each row without values those of `filler`."""
        empty = self.lengths == 0
        if not empty.any():
            return self
        lengths = np.where(empty, len(filler), self.lengths)
        filled = np.repeat(empty, lengths)
        order = np.empty(len(filled), np.int64)
        order[~filled] = np.arange(len(self.values))
        order[filled] = len(self.values) + np.tile(np.arange(len(filler)), empty.sum())
        values = pa.concat_arrays([self.values, filler.cast(self.values.type)]).take(order)
        return Ragged(values, lengths, self.listed or len(filler) > 1)

    def to_arrow(self) -> pa.Array:
        if self.listed:
            return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), self.values)
        if len(self.values) == len(self):
            return self.values
        return self.values.take(pa.array(self.offsets[:-1], mask=self.lengths == 0))


def as_list_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A list column, a null becoming an empty list."""
    return replace(Ragged.of(column), listed=True).to_arrow()


def replace_leaves(column: pa.Array | pa.ChunkedArray, values: pa.Array | np.ndarray) -> pa.Array:
    """The column's shape and nulls, with `values` in the place of its leaves."""
    cells = Ragged.of(column)
    nested = is_list(cells.values.type) or cells.values.null_count
    return cells.holding(replace_leaves(cells.values, values) if nested else values).to_arrow()


def with_list_columns(table: pa.Table, names: Iterable[str]) -> pa.Table:
    """Makes list columns of the named ones, a null becoming an empty list."""
    for name in names:
        table = table.set_column(table.column_names.index(name), name, as_list_column(table[name]))
    return table
