"""`cross`: whole numbers hashed together, as MLPerf's DLRMv4 does it. For other ids there is `combo`."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from features.columns.column import Column
from features.columns.hashing import hash_integer_rows
from features.operators.base import Feature


class CrossFeature(Feature):
    num_buckets: int = Field(gt=0, lt=2**53)

    gives: ClassVar[Literal["ids"]] = "ids"
    arity: ClassVar[tuple[int, int]] = (2, 16)

    def compute(self, inputs: Sequence[Column]) -> Column:
        numbers = np.stack([column.number().to_numpy(zero_copy_only=False) for column in inputs], 1)
        for column, own in zip(inputs, numbers.T, strict=True):
            column.refuse_rows((own % 1 > 0) | (abs(own) >= 2**53), "are not whole numbers below 2^53", "Use a combo.")
        rows = hash_integer_rows(np.nan_to_num(numbers).astype(np.int64)) % np.uint64(self.num_buckets)
        return inputs[0].holding(pa.array(rows.astype(np.int64), mask=np.isnan(numbers).any(1)))
