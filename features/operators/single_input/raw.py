"""`raw`: a number, or a vector of them."""

from collections.abc import Sequence

from features.columns.column import Column
from features.operators.base import Feature


class RawFeature(Feature):
    """A numeric column: dense as it is or normalized, or put into buckets for an embedding."""

    type_name = "raw"
    output_kind = "numbers"
    is_plain_number = True

    def compute(self, inputs: Sequence[Column]) -> Column:
        return inputs[0]
