"""`kv_dot`: the sum of products over the keys that two weighted lists share."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.operators.base import Feature
from features.operators.rowwise import find_in_rows, reduce_rows


class KvDotFeature(Feature):
    arity: ClassVar[tuple[int, int]] = (2, 2)

    def compute(self, inputs: Sequence[Column]) -> Column:
        (keys, weights), (others, other_weights) = (column.weighted(self.separator) for column in inputs)
        products = weights.values.to_numpy() * np.append(other_weights.values.to_numpy(), 0)[find_in_rows(keys, others)]
        sums = reduce_rows(products, keys.lengths, "sum")
        return self.made_of(pa.array(sums, mask=(keys.lengths == 0) | (others.lengths == 0)), inputs[0])
