"""`raw`: a number, or a vector of them."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from features.columns.column import Column
from features.operators.base import Feature


class RawFeature(Feature):
    gives: ClassVar[Literal["numbers"]] = "numbers"

    def compute(self, inputs: Sequence[Column]) -> Column:
        return inputs[0]
