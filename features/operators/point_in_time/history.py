"""`history`: the values of a key's latest events, oldest first."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
from pydantic import Field

from features.columns.column import MAX_CELL_VALUES, Column
from features.columns.ragged import Ragged, as_list_column, concat_ranges
from features.operators.base import SequenceSpec
from features.operators.point_in_time.base import PointInTimeFeature


class HistoryFeature(PointInTimeFeature):
    length: int = Field(50, gt=0, le=MAX_CELL_VALUES)

    newest_last: ClassVar[bool] = True

    @property
    def step_count(self) -> int:
        return self.length

    @property
    def is_sequence(self) -> bool:
        return True

    @property
    def flat(self) -> bool:
        """Whether each step is stored as one value, not as a list."""
        return self.separator is None and self.value_dim == 1

    def steps(self, column: Column) -> Ragged:
        steps = SequenceSpec().steps(column)
        return steps.keep(steps.positions >= np.repeat(steps.lengths, steps.lengths) - self.length)

    def payload(self, inputs: Sequence[Column], rows: int) -> dict[str, pa.Array]:
        values = self.typed(inputs[0])
        if self.flat:
            inputs[0].refuse_rows(
                values.lengths > 1, "hold several values", "Give their history a `separator`, even for lists."
            )
        return {"value": as_list_column(values.to_arrow())}

    def read(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        lengths = np.minimum(stops - starts, self.length)
        chosen = concat_ranges(stops - lengths, lengths)
        return Ragged(events["value"].take(chosen).combine_chunks(), lengths, True).to_arrow()

    def compact(self, events: pa.Table, horizon: int, zone: str) -> pa.Table:
        keys = events["key"].to_numpy()
        return events.filter(np.searchsorted(keys, keys, "right") - np.arange(len(keys)) <= self.length)
