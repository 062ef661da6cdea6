"""`bool_mask`: the values whose place in a mask is true."""

from collections.abc import Sequence
from typing import ClassVar

import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.ragged import to_mask
from features.operators.base import Feature


class BoolMaskFeature(Feature):
    arity: ClassVar[tuple[int, int]] = (2, 2)
    several: ClassVar[bool] = True

    @property
    def discrete(self) -> bool:
        """Only numbers in buckets can come in any count."""
        return not (self.boundaries or self.quantiles) or super().discrete

    def compute(self, inputs: Sequence[Column]) -> Column:
        column, mask_column = inputs
        values, mask = column.cells(self.separator), mask_column.numbers(self.separator)
        both = (column.ids(self.separator) if self.discrete else column.numbers(self.separator).drop_null()).lengths > 0
        both &= mask.drop_null().lengths > 0
        problem = f"differ in length from {column.name}"
        mask_column.refuse_rows(both & (values.lengths != mask.lengths), problem, "Check separator.")
        values, mask = (cells.keep(both[cells.parents]) for cells in (values, mask))
        return column.holding(values.keep(to_mask(pc.not_equal(mask.values, 0.0))))
