"""`lookup`: the values that a row's map has for that row's keys, as ids or combined into a number or vector."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from features.columns.column import Column, blame_parent_rows
from features.columns.ragged import Ragged
from features.operators.base import Feature
from features.operators.rowwise import Combiner, find_in_rows, reduce_rows


def look_up(maps: Column, keys: Ragged, separator: str | None, key_separator: str = ":") -> Ragged:
    """Returns the values that each row's map has for the row's keys, in the keys' order. Absent keys are skipped."""
    map_keys, map_values = maps.pairs(separator, key_separator)
    indices = find_in_rows(keys, map_keys)
    return keys.with_values(map_values.array.take(pa.array(indices, mask=indices < 0))).drop_null()


class LookupFeature(Feature):
    """Looks up keys, the second input, in a map, the first input. Keys that the map lacks are skipped.

    The values are combined into a number, or a vector of `value_dim` numbers. With `zch`, a vocabulary or the like,
    they are ids instead. For example, the map `tea:0.7|jam:0.3` and the key `tea` give 0.7.

    ```yaml
    features:
      category_interest: {type: lookup, input: [interests, category], separator: "|"}
    ```
    """

    combiner: Combiner = "sum"
    """How the numbers of several keys are reduced to one. It is not used for ids."""

    type_name = "lookup"
    arity = (2, 2)
    multi_valued = True

    def compute(self, inputs: Sequence[Column]) -> Column:
        maps, keys = inputs
        hits = look_up(maps, keys.ids(self.separator), self.separator)
        if self.discrete:
            return maps.with_values(hits)
        dim = self.value_dim
        values = maps.with_values(hits.values)
        with blame_parent_rows(hits.row_indices, len(hits)):
            numbers = values.numbers("," if dim > 1 else None).drop_null()
            values.refuse_rows(~np.isin(numbers.lengths, (0, dim)), f"do not hold {dim} numbers", "Check value_dim.")
        vectors = numbers.values.to_numpy().reshape(-1, dim)
        reduced = reduce_rows(vectors, hits.keep(numbers.lengths > 0).lengths, self.combiner)
        return maps.with_values(Ragged(pa.array(reduced.ravel()), np.full(len(hits), dim), is_list_column=dim > 1))
