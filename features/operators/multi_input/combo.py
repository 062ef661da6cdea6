"""`combo`: the Cartesian product of the ids of several inputs, the first varying slowest."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.hashing import join_length_prefixed
from features.columns.ragged import Ragged, lengths_to_offsets
from features.operators.base import Feature
from features.runtime.value_limit import check_value_count

MAX_COMBINATIONS = 100_000


class ComboFeature(Feature):
    """A feature cross: one id for each combination of the ids of 2 to 16 inputs.

    In a vocabulary, write a combination with `_` between its parts, as in `phone_books`. A row can have up to 100,000
    combinations.

    ```yaml
    features:
      user_category: {type: combo, input: [user, category], zch: {size: 65536}}
    ```
    """

    type_name = "combo"
    output_kind = "ids"
    arity = (2, 16)
    combines_ids = True

    @property
    def reads_ids(self) -> bool:
        return True

    def compute(self, inputs: Sequence[Column]) -> Column:
        factors = [column.ids(self.separator) for column in inputs]
        sizes = np.prod([factor.lengths for factor in factors], axis=0, dtype=np.float64)
        problem = f"give a row more than {MAX_COMBINATIONS:,} combinations with {', '.join(self.input[1:])}"
        inputs[0].refuse_rows(sizes > MAX_COMBINATIONS, problem, "Shorten these lists.")
        check_value_count(int(sizes.sum()), f"column {inputs[0].name}")

        lengths = sizes.astype(np.int64)
        row_indices = np.repeat(np.arange(len(lengths)), lengths)
        # A combination's position in its row is a mixed-radix number, with one digit for each input.
        positions = np.arange(len(row_indices)) - lengths_to_offsets(lengths)[row_indices]
        parts: list[pa.Array] = []
        for factor in reversed(factors):
            positions, digits = np.divmod(positions, factor.lengths[row_indices])
            parts.insert(0, factor.values.take(factor.offsets[row_indices] + digits))
        # A vocabulary is written by people, so its words are joined readably. Ids for hashing are joined unambiguously.
        joined = pc.binary_join_element_wise(*parts, "_") if self.has_vocabulary else join_length_prefixed(parts)
        return inputs[0].with_values(Ragged(joined, lengths, any(factor.is_list_column for factor in factors)))
