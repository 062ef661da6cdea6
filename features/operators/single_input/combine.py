"""`combine`: one number from a row's several."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from features.columns.column import Column
from features.operators.base import Feature
from features.operators.rowwise import Combiner, reduce_rows


class CombineFeature(Feature):
    combiner: Combiner = "sum"
    value_map: dict[str, float] | None = Field(None, min_length=1)
    """A number for each word. Other words are left out."""

    def compute(self, inputs: Sequence[Column]) -> Column:
        (column,) = inputs
        if self.value_map:
            words = column.ids(self.separator)
            found = pc.index_in(words.values, pa.array(list(self.value_map)))
            numbers = words.holding(pa.array(list(self.value_map.values()), pa.float64()).take(found)).drop_null()
        else:
            numbers = column.numbers(self.separator).drop_null()
        return self.made_of(pa.array(reduce_rows(numbers.values.to_numpy(), numbers.lengths, self.combiner)), column)
