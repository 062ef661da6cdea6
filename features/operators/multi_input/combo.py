"""`combo`: every combination of the ids of several columns, the first varying slowest."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.hashing import join_length_prefixed
from features.columns.ragged import Ragged, lengths_to_offsets
from features.operators.base import Feature
from features.runtime.value_limit import check_value_count

MOST_COMBINATIONS = 100_000


class ComboFeature(Feature):
    gives: ClassVar[Literal["ids"]] = "ids"
    arity: ClassVar[tuple[int, int]] = (2, 16)

    def compute(self, inputs: Sequence[Column]) -> Column:
        sides = [column.ids(self.separator) for column in inputs]
        sizes = np.prod([side.lengths for side in sides], axis=0, dtype=np.float64)
        problem = f"give a row more than {MOST_COMBINATIONS:,} combinations with {', '.join(self.input[1:])}"
        inputs[0].refuse_rows(sizes > MOST_COMBINATIONS, problem, "Shorten these lists.")

        check_value_count(int(sizes.sum()), f"column {inputs[0].name}")
        lengths = sizes.astype(np.int64)
        row = np.repeat(np.arange(len(lengths)), lengths)
        position = np.arange(len(row)) - lengths_to_offsets(lengths)[row]
        parts: list[pa.Array] = []
        for side in reversed(sides):
            position, own = np.divmod(position, side.lengths[row])
            parts.insert(0, side.values.take(side.offsets[row] + own))
        # People write a vocabulary, so its words are joined readably. Hashed ones must be unambiguous.
        joined = pc.binary_join_element_wise(*parts, "_") if self.has_words else join_length_prefixed(parts)
        return inputs[0].holding(Ragged(joined, lengths, any(side.listed for side in sides)))
