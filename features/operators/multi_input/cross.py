"""`cross`: whole numbers hashed together, as MLPerf's DLRMv4 does it. For other ids there is `combo`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pydantic import Field

from features.columns.column import Column
from features.columns.hashing import hash_integer_rows
from features.operators.base import Feature


class CrossFeature(Feature):
    """Hashes 2 to 16 whole numbers into one id, as MLPerf's DLRMv4 does. For other crosses, use `combo`.

    The id is the XXH64 hash, with seed 0, of the numbers as little-endian int64s, modulo `num_buckets`. It is missing
    if any of the numbers is.

    ```yaml
    features:
      user_position: {type: cross, input: [user, position], num_buckets: 1000}
    ```
    """

    num_buckets: int = Field(gt=0, lt=2**53)
    """The number of rows in the embedding table."""

    type_name = "cross"
    output_kind = "ids"
    arity = (2, 16)

    def compute(self, inputs: Sequence[Column]) -> Column:
        matrix = np.stack([column.number().to_numpy(zero_copy_only=False) for column in inputs], axis=1)
        for column, numbers in zip(inputs, matrix.T, strict=True):
            bad = (numbers % 1 > 0) | (abs(numbers) >= 2**53)
            column.refuse_rows(bad, "are not whole numbers below 2^53", "Use a combo.")
        buckets = hash_integer_rows(np.nan_to_num(matrix).astype(np.int64)) % np.uint64(self.num_buckets)
        return inputs[0].with_values(pa.array(buckets.astype(np.int64), mask=np.isnan(matrix).any(axis=1)))
