"""`id`: a category, or several, with or without weights."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from features.columns.column import Column
from features.columns.ragged import Ragged
from features.operators.base import Feature


class IdFeature(Feature):
    weighted: bool = False

    gives: ClassVar[Literal["ids"]] = "ids"

    @property
    def is_weighted(self) -> bool:
        return self.weighted

    def compute(self, inputs: Sequence[Column]) -> Column:
        (column,) = inputs
        return column.holding(column.pairs(self.separator)[0]) if self.weighted else column

    def weights(self, inputs: Sequence[Column]) -> Ragged:
        return inputs[0].weighted(self.separator)[1]
