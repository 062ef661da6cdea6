"""`match`: the value that a row's map of maps has for two keys. As text, such a map is `p^s:1,t:2|q^s:3`."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.ragged import Ragged
from features.operators.base import Feature
from features.operators.multi_input.lookup import look_up


class MatchFeature(Feature):
    """Looks up a value in a map of maps. The inputs are the map, the outer key and the inner key.

    As text, such a map is written `tea^phone:1,tablet:2|jam^phone:3`. With the keys `tea` and `tablet`, it gives 2.

    ```yaml
    features:
      past_views: {type: match, input: [views_by_category_and_device, category, device], boundaries: [1, 3]}
    ```
    """

    type_name = "match"
    arity = (3, 3)

    def compute(self, inputs: Sequence[Column]) -> Column:
        maps = inputs[0]
        outer_keys = inputs[1].id()
        inner_keys = inputs[2].id()
        if not pa.types.is_map(maps.array.type) or pa.types.is_nested(maps.array.type.item_type):
            return _look_up_nested(maps, outer_keys, inner_keys)
        # A JSON object of objects is read as one flat map, with keys such as `p.s`.
        paths = pc.binary_join_element_wise(outer_keys, inner_keys, ".")
        values = maps.with_values(look_up(maps, Ragged.of(paths), separator=None))
        if values.array.type != pa.string():
            return values
        # The values of a flat map may themselves be inner maps, as text.
        return maps.with_values(pc.coalesce(values.array, _look_up_nested(maps, outer_keys, inner_keys).array))


def _look_up_nested(maps: Column, outer_keys: pa.Array, inner_keys: pa.Array) -> Column:
    inner_maps = maps.with_values(look_up(maps, Ragged.of(outer_keys), separator="|", key_separator="^"))
    return maps.with_values(look_up(inner_maps, Ragged.of(inner_keys), separator=",", key_separator=":"))
