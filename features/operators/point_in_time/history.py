"""`history`: the values of a key's latest events, oldest first."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from pydantic import Field

from features.columns.column import MAX_CELL_VALUES, Column
from features.columns.ragged import Ragged, as_list_column, concat_ranges
from features.operators.base import FEATURE_PREFIX, FeatureEntry, SequenceSpec
from features.operators.point_in_time.base import PointInTimeFeature


def field_feature_name(history: str, input_name: object) -> str:
    """Returns the name of the feature that a history of several inputs, or a timeline, makes for one of them."""
    return f"{history}_{str(input_name).removeprefix(FEATURE_PREFIX)}"


class HistoryFeature(PointInTimeFeature):
    """A sequence of the values in a key's latest events, oldest first, such as the items that a user last clicked.

    If the input is a feature, the history shares that feature's embedding table, and does not add to its ZCH counts.
    Several inputs make one aligned feature each, named `<name>_<input>`. If an event can have several values, the
    history needs a `separator`.

    ```yaml
    features:
      item: {type: id, zch: {size: 65536}}
      clicked_items: {type: history, input: item, by: user, where: click = 1, length: 20}
    ```
    """

    length: int = Field(50, gt=0, le=MAX_CELL_VALUES)
    """How many of the latest events to keep."""

    type_name = "history"
    newest_last = True

    @classmethod
    def expand(cls, name: str, entry: FeatureEntry, declared_names: Collection[str]) -> dict[str, FeatureEntry]:
        """Expands a history of several inputs into one history for each input, all over the same events."""
        inputs = entry.get("input")
        if not isinstance(inputs, list) or len(inputs) < 2:
            return super().expand(name, entry, declared_names)
        fields = {field_feature_name(name, input_name): entry | {"input": input_name} for input_name in inputs}
        if taken := [field for field in fields if field in declared_names]:
            raise ValueError(f"{name} makes a feature {taken[0]}, but that name is taken. Rename one of them.")
        return fields

    @property
    def reads_ids(self) -> bool:
        return self.discrete

    @property
    def step_count(self) -> int:
        return self.length

    @property
    def is_sequence(self) -> bool:
        return True

    @property
    def is_flat(self) -> bool:
        """Whether each step is stored as one value, not as a list."""
        return self.separator is None and self.value_dim == 1

    def steps(self, column: Column) -> Ragged:
        """Splits each row's history into steps, and keeps the last `length`."""
        steps = SequenceSpec().steps(column)
        return steps.keep(steps.positions >= np.repeat(steps.lengths, steps.lengths) - self.length)

    def event_payload(self, inputs: Sequence[Column], row_count: int) -> dict[str, pa.Array]:
        values = self.parse_values(inputs[0])
        if self.is_flat:
            fix = "Give their history a `separator`, even for lists."
            inputs[0].refuse_rows(values.lengths > 1, "hold several values", fix)
        return {"value": as_list_column(values.to_arrow())}

    def aggregate(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        lengths = np.minimum(stops - starts, self.length)
        latest = concat_ranges(stops - lengths, lengths)
        return Ragged(events["value"].take(latest).combine_chunks(), lengths, is_list_column=True).to_arrow()

    def compact(self, events: pa.Table, horizon: int, zone: str) -> pa.Table:
        keys = events["key"].to_numpy()
        distance_from_end = np.searchsorted(keys, keys, "right") - np.arange(len(keys))
        return events.filter(distance_from_end <= self.length)
