"""Rows read from a file, which remember where they stood in it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from features.columns.ragged import Ragged, lengths_to_offsets
from features.columns.values import Column, to_plain_array
from features.io.listing import FileSplit
from features.io.locations import Location
from features.runtime.errors import BadValues, RecmillError


@dataclass(frozen=True)
class FileChunk:
    table: pa.Table
    origin: Location
    positions: np.ndarray
    place: Callable[[int], str]
    """Words for a position, such as "line 77"."""
    broken: Sequence[tuple[int, str, str]] = ()
    """For a tolerant reader, the position, the fault and the text of each record that is not in the table."""
    joined: Mapping[str, Callable[[Column, BadValues], str]] = field(default_factory=dict)
    """For each column that a join added, what finds its bad values in the side table, and says where they are."""

    def where(self, row: int) -> str:
        return self.place(int(self.positions[row]))

    def take(self, rows: np.ndarray) -> "FileChunk":
        """Keeps the given rows, which are in order."""
        if len(rows) == len(self.positions):
            return self
        return replace(self, table=self.table.take(rows), positions=self.positions[rows])

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Adds the file and the line to any error about these rows."""
        try:
            yield
        except BadValues as error:
            if (name := error.subject.removeprefix("column ")) in self.joined and name in self.table.column_names:
                raise RecmillError(self.joined[name](Column.of(self.table, name), error)) from None
            raise RecmillError(f"{self.origin}, {error.describe(self.where(error.rows[0]))}") from None
        except RecmillError as error:
            raise RecmillError(f"{self.origin}: {error}") from None


class Format(Protocol):
    """An open file of one format."""

    schema: pa.Schema
    """Its columns under the file's own names, with the types that stay the same from chunk to chunk."""

    def read(self, split: FileSplit, columns: Sequence[str] | None) -> Iterator[FileChunk]: ...


def normalize_column_name(name: str) -> str:
    """A header without the differences that people do not mean: letter case, and spaces."""
    return "_".join(name.replace("\ufeff", "").casefold().split())


def with_parent_maps(schema: pa.Schema) -> pa.Schema:
    """Adds, for `a.b` and `a.c`, a map `a`. JSON does not tell a record from a map."""
    parents = dict.fromkeys(name[:at] for name in schema.names for at, mark in enumerate(name) if mark == "." and at)
    return pa.schema(
        [*schema, *((name, pa.map_(pa.string(), pa.string())) for name in parents if name not in schema.names)]
    )


def get_column(table: pa.Table, name: str) -> pa.Array | pa.ChunkedArray:
    """A column of `with_parents(table.schema)`, or nulls for one that it lacks."""
    if name in table.column_names:
        return table[name]
    fields = {own.removeprefix(f"{name}."): table[own] for own in table.column_names if own.startswith(f"{name}.")}
    if not fields:
        return pa.nulls(len(table))
    cells = [Ragged.of(Column(name, to_plain_array(column)).text(",")) for column in fields.values()]
    order = np.argsort(np.concatenate([each.parents for each in cells]), kind="stable")
    keys = pa.array(list(fields)).take(np.repeat(np.arange(len(cells)), [len(each.values) for each in cells])[order])
    offsets = pa.array(lengths_to_offsets(np.sum([each.lengths for each in cells], axis=0)), pa.int32())
    return pa.MapArray.from_arrays(offsets, keys, pa.concat_arrays([each.values for each in cells]).take(order))


def flatten_structs(table: pa.Table) -> pa.Table:
    """Nested records become columns with dotted names."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        for number, column in enumerate(table.schema):
            if column.type == pa.struct([]):  # it would vanish
                table = table.set_column(number, column.name, pa.nulls(len(table)))
        table = table.flatten()
    return table
