"""Rectangles of a table, in which ranks hold it and checkpoints store it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Block:
    """The `rows` rows of a table from `row` on, and of those the `columns` columns from `column` on."""

    row: int
    rows: int
    column: int
    columns: int

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Returns whether each of these table rows is in the block."""
        return (rows >= self.row) & (rows < self.row + self.rows)

    def overlap(self, other: "Block") -> "Block | None":
        """Returns the part that both blocks cover, or None."""
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Block(row, rows, column, columns) if rows > 0 and columns > 0 else None

    def slices_in(self, outer: "Block") -> tuple[slice, slice]:
        """Returns the rows and columns that select this block from a tensor that holds `outer`."""
        row, column = self.row - outer.row, self.column - outer.column
        return slice(row, row + self.rows), slice(column, column + self.columns)

    def split_rows(self, rows: int) -> list["Block"]:
        """Returns it as consecutive blocks of at most `rows` rows."""
        stop = self.row + self.rows
        return [Block(row, min(rows, stop - row), self.column, self.columns) for row in range(self.row, stop, rows)]
