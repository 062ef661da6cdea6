"""Rectangles of a table, in which ranks hold it and checkpoints store it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Block:
    row: int
    rows: int
    column: int
    columns: int

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return (rows >= self.row) & (rows < self.row + self.rows)

    def overlap(self, other: "Block") -> "Block | None":
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Block(row, rows, column, columns) if rows > 0 and columns > 0 else None

    def within(self, outer: "Block") -> tuple[slice, slice]:
        row, column = self.row - outer.row, self.column - outer.column
        return slice(row, row + self.rows), slice(column, column + self.columns)

    def cut(self, rows: int) -> list["Block"]:
        stop = self.row + self.rows
        return [Block(row, min(rows, stop - row), self.column, self.columns) for row in range(self.row, stop, rows)]
