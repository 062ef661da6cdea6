"""`match`: the value that a row's map of maps has for two keys. As text, the map is `p^s:1,t:2|q^s:3`."""

from collections.abc import Sequence
from typing import ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.ragged import Ragged
from features.operators.base import Feature
from features.operators.multi_input.lookup import look_up


class MatchFeature(Feature):
    arity: ClassVar[tuple[int, int]] = (3, 3)

    def compute(self, inputs: Sequence[Column]) -> Column:
        table, outer, inner = inputs[0], inputs[1].id(), inputs[2].id()

        def in_two_steps() -> Column:
            maps = table.holding(look_up(table, Ragged.of(outer), "|", "^"))
            return table.holding(look_up(maps, Ragged.of(inner), ",", ":"))

        kind = table.array.type
        if not pa.types.is_map(kind) or pa.types.is_nested(kind.item_type):
            return in_two_steps()
        # A JSON object of objects is read as one map, with keys such as `p.s`.
        path = pc.binary_join_element_wise(outer, inner, ".")
        found = table.holding(look_up(table, Ragged.of(path), None))
        if found.array.type != pa.string():
            return found
        return table.holding(pc.coalesce(found.array, in_two_steps().array))  # a value may be an inner map, as text
