"""`id`: a category, or several, with or without weights."""

from collections.abc import Sequence

from features.columns.column import Column
from features.columns.ragged import Ragged
from features.operators.base import Feature


class IdFeature(Feature):
    """An id column, or with `separator` or a list, several ids a row."""

    weighted: bool = False
    """Whether the ids have weights, written as `id:weight` or given as a map."""

    type_name = "id"
    output_kind = "ids"
    is_plain_id = True

    @property
    def is_weighted(self) -> bool:
        return self.weighted

    @property
    def reads_ids(self) -> bool:
        return not self.weighted

    def compute(self, inputs: Sequence[Column]) -> Column:
        (column,) = inputs
        if not self.weighted:
            return column
        ids, _ = column.pairs(self.separator)
        return column.with_values(ids)

    def weights(self, inputs: Sequence[Column]) -> Ragged:
        _, weights = inputs[0].weighted(self.separator)
        return weights
