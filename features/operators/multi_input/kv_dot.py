"""`kv_dot`: the dot product of two sparse vectors, each a map from key to weight."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.operators.base import Feature
from features.operators.rowwise import find_in_rows, reduce_rows


class KvDotFeature(Feature):
    """The dot product of two maps from keys to weights: the sum of the products over the keys that both have.

    A key without a weight has the weight 1. The result is missing if either map is empty. For example,
    `tea:0.7|jam:0.3` and `tea:2|mug:1` give 1.4.

    ```yaml
    features:
      topic_match: {type: kv_dot, input: [interests, topics], separator: "|"}
    ```
    """

    type_name = "kv_dot"
    arity = (2, 2)

    def compute(self, inputs: Sequence[Column]) -> Column:
        left_keys, left_weights = inputs[0].weighted(self.separator)
        right_keys, right_weights = inputs[1].weighted(self.separator)
        # A key without a match has the index -1, which picks the appended 0.
        matched_weights = np.append(right_weights.values.to_numpy(), 0)[find_in_rows(left_keys, right_keys)]
        sums = reduce_rows(left_weights.values.to_numpy() * matched_weights, left_keys.lengths, "sum")
        missing = (left_keys.lengths == 0) | (right_keys.lengths == 0)
        return self.numeric_result(pa.array(sums, mask=missing), inputs[0])
