"""Side-table joins in process, for scoring. They give what Spark's joins gave in training."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.hashing import KeyIndex, hash_ids, join_length_prefixed
from features.columns.ragged import as_array
from features.columns.values import Column


class SideTableSchema(Protocol):
    @property
    def key(self) -> list[str]: ...

    @property
    def columns(self) -> list[str]: ...


def stored_key_column(position: int) -> str:
    """Where a stored side table keeps the text of a part of its key."""
    return f"__key{position}"


@dataclass(frozen=True)
class SideTable:
    key: list[str]
    """The events' columns to join on."""
    rows: pa.Table

    @property
    def columns(self) -> list[str]:
        return self.rows.column_names[len(self.key) :]

    @cached_property
    def _keys(self) -> pa.Array:
        return _joined([as_array(self.rows[stored_key_column(i)]) for i in range(len(self.key))])

    @cached_property
    def index(self) -> KeyIndex:
        return KeyIndex.of(self._keys)

    def repeated_key(self) -> str | None:
        """The text of a key that is on several rows."""
        counts = pc.value_counts(self._keys.drop_null())
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        return (
            str(self.rows[stored_key_column(0)][pc.index(self._keys, repeated[0]).as_py()]) if len(repeated) else None
        )

    def attach(self, events: pa.Table) -> pa.Table:
        """Left-joins the columns that `events` lack. Those that they bring are used as they are."""
        lacking = [name for name in self.columns if name not in events.column_names]
        if not lacking or not set(self.key) <= set(events.column_names):
            return events
        for name, column in self.look_up([Column.of(events, name) for name in self.key], lacking).items():
            events = events.append_column(name, column)
        return events

    def look_up(self, keys: Sequence[Column], columns: Sequence[str]) -> dict[str, pa.Array]:
        found = self.index.index_in(_joined([column.id() for column in keys]))
        return {name: as_array(self.rows[name].take(found)) for name in columns}


def rows_with_keys(rows: pa.Table, key: Sequence[str], keys: Mapping[str, np.ndarray]) -> np.ndarray:
    """Which rows of a stored side table have one of these ids' keys, in a part of its key or in a column."""
    own = {name: stored_key_column(position) for position, name in enumerate(key)}
    found = np.zeros(len(rows), bool)
    for name, listed in keys.items():
        if own.get(name, name) in rows.column_names:
            found |= np.isin(hash_ids(Column.of(rows, own.get(name, name)).id()), listed)
    return found


def _joined(parts: Sequence[pa.Array]) -> pa.Array:
    return parts[0] if len(parts) == 1 else join_length_prefixed(parts)


def required_input_columns(
    wanted: Collection[str], sides: Sequence[SideTableSchema], present: Collection[str] = ()
) -> list[str]:
    """The columns that rows must have, so that with their side tables they give `wanted`."""
    needed = dict.fromkeys(wanted)
    for side in reversed(sides):
        if joined := [name for name in side.columns if name in needed and name not in present]:
            needed = {name: None for name in (*needed, *side.key) if name not in joined}
    return list(needed)
