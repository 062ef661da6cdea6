"""`lookup`: the values that a row's map has for that row's keys."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from features.columns.column import Column, blame_parent_rows
from features.columns.ragged import Ragged
from features.operators.base import Feature
from features.operators.rowwise import Combiner, find_in_rows, reduce_rows


def look_up(table: Column, keys: Ragged, separator: str | None, mark: str = ":") -> Ragged:
    """The values of the keys that each row's map has, in the keys' order."""
    known, values = table.pairs(separator, mark)
    found = find_in_rows(keys, known)
    return keys.holding(values.array.take(pa.array(found, mask=found < 0))).drop_null()


class LookupFeature(Feature):
    combiner: Combiner = "sum"

    arity: ClassVar[tuple[int, int]] = (2, 2)
    several: ClassVar[bool] = True

    def compute(self, inputs: Sequence[Column]) -> Column:
        table, keys = inputs
        hits = look_up(table, keys.ids(self.separator), self.separator)
        if self.discrete:
            return table.holding(hits)
        dim, values = self.value_dim, table.holding(hits.values)
        with blame_parent_rows(hits.parents, len(hits)):
            numbers = values.numbers("," if dim > 1 else None).drop_null()
            values.refuse_rows(~np.isin(numbers.lengths, (0, dim)), f"do not hold {dim} numbers", "Check value_dim.")
        vectors = numbers.values.to_numpy().reshape(-1, dim)
        result = reduce_rows(vectors, hits.keep(numbers.lengths > 0).lengths, self.combiner)
        return table.holding(Ragged(pa.array(result.ravel()), np.full(len(hits), dim), dim > 1))
