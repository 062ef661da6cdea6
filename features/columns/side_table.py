"""Joins side tables to events in memory, for scoring. The results equal those of Spark's joins in the feature job."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.arrays import as_array
from features.columns.column import Column
from features.columns.hashing import KeyIndex, hash_ids, join_length_prefixed


class SideTableSchema(Protocol):
    """The names in a side table: the events' columns that it is joined on, and the columns that it adds."""

    @property
    def key(self) -> list[str]: ...

    @property
    def columns(self) -> list[str]: ...


def stored_key_column(position: int) -> str:
    """The column in which a stored side table keeps one part of its join key, as text."""
    return f"__key{position}"


@dataclass(frozen=True)
class SideTable:
    """One snapshot of a side table, such as the items' attributes."""

    key: list[str]
    """The events' columns to join on."""
    rows: pa.Table
    """A `stored_key_column` for each part of the key, and then the columns that the join adds."""

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the join adds."""
        return self.rows.column_names[len(self.key) :]

    @cached_property
    def _key_texts(self) -> pa.Array:
        return _combine_key([as_array(self.rows[stored_key_column(i)]) for i in range(len(self.key))])

    @cached_property
    def index(self) -> KeyIndex:
        """Finds a row by its hashed join key."""
        return KeyIndex.of(self._key_texts)

    def repeated_key(self) -> str | None:
        """Returns the first part of a join key that occurs in several rows, or None if all keys are unique."""
        counts = pc.value_counts(self._key_texts.drop_null())
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        if not len(repeated):
            return None
        row = pc.index(self._key_texts, repeated[0]).as_py()
        return str(self.rows[stored_key_column(0)][row])

    def attach(self, events: pa.Table) -> pa.Table:
        """Left-joins the side table's columns that `events` lack. Without the key columns, `events` is unchanged."""
        missing = [name for name in self.columns if name not in events.column_names]
        if not missing or not set(self.key) <= set(events.column_names):
            return events
        for name, column in self.look_up([Column.of(events, name) for name in self.key], missing).items():
            events = events.append_column(name, column)
        return events

    def look_up(self, keys: Sequence[Column], columns: Sequence[str]) -> dict[str, pa.Array]:
        """Returns the `columns` of the row that matches each row of `keys`, or nulls where no row matches.

        `keys` has a column for each part of the join key.
        """
        matches = self.index.index_in(_combine_key([column.id() for column in keys]))
        return {name: as_array(self.rows[name].take(matches)) for name in columns}


def _combine_key(parts: Sequence[pa.Array]) -> pa.Array:
    return parts[0] if len(parts) == 1 else join_length_prefixed(parts)


def rows_with_keys(rows: pa.Table, key: Sequence[str], ids_by_column: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns a mask of a stored side table's rows that hold any of the given ids.

    `key` names the table's join key. `ids_by_column` has the hashed ids to look for in each column, which may be a part
    of the join key or any other column.
    """
    stored_names = {name: stored_key_column(position) for position, name in enumerate(key)}
    mask = np.zeros(len(rows), bool)
    for name, ids in ids_by_column.items():
        stored_name = stored_names.get(name, name)
        if stored_name in rows.column_names:
            mask |= np.isin(hash_ids(Column.of(rows, stored_name).id()), ids)
    return mask


def required_input_columns(
    target_columns: Collection[str], side_tables: Sequence[SideTableSchema], present: Collection[str] = ()
) -> list[str]:
    """Returns the columns that rows must have so that, after joining the side tables, they have the `target_columns`.

    Columns that are already `present` in the rows are not taken from a join.
    """
    required = dict.fromkeys(target_columns)
    for side in reversed(side_tables):  # a later join's key may come from an earlier join
        if joined := [name for name in side.columns if name in required and name not in present]:
            required = {name: None for name in (*required, *side.key) if name not in joined}
    return list(required)
