"""`timeline`: a history whose events are stored once, and not again in every row that sees them.

It is spelt out into a feature for each input, and one without an input, its clock, for the events' times.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import Field

from features.columns.column import MAX_CELL_VALUES, Column
from features.columns.ragged import Ragged, to_mask
from features.columns.times import HOUR, parse_event_times
from features.config.source import TimeFormat, TimeZone
from features.operators.base import SequenceSpec
from features.operators.point_in_time.history import HistoryFeature

KEYS = ("type", "input", "by", "where", "length", "refresh", "ties", "parts")
POINTER_FIELDS = ("by", "until", "ties")


@dataclass(frozen=True)
class Timeline:
    name: str
    fields: list[str]

    @property
    def clock(self) -> str:
        return f"{self.name}_time"

    @property
    def features(self) -> list[str]:
        return [self.clock, *self.fields]

    @property
    def columns(self) -> list[str]:
        """All that a partition has of it."""
        return [f"{self.name}__{part}" for part in POINTER_FIELDS]


class TimelineFeature(HistoryFeature):
    length: int = Field(200, gt=0, le=MAX_CELL_VALUES)
    timeline: str
    """Filled in, as are the clock's next two, by which it reads the times that a request brings."""
    timezone: TimeZone = "UTC"
    time_format: TimeFormat | None = None
    lanes: int = 1
    """Filled in by the trainer: over how many of a table's keys a batch's events are dealt."""

    arity: ClassVar[tuple[int, int]] = (0, 1)
    longest_chain: ClassVar[int] = 128  # a snapshot repeats every key's events

    @property
    def mean_pooled(self) -> bool:
        return not self.flat

    def meaning(self) -> dict[str, Any]:
        return {key: own for key, own in super().meaning().items() if key != "lanes"}

    def steps(self, column: Column) -> Ragged:
        """All that a row brings, as which are its latest depends on its time."""
        return SequenceSpec().steps(column)

    def payload(self, inputs: Sequence[Column], rows: int) -> dict[str, pa.Array]:
        return super().payload(inputs, rows) if self.input else {}

    def compact(self, events: pa.Table, horizon: int, zone: str) -> pa.Table:
        """A snapshot also serves its own day's rows, whose horizon is a day earlier."""
        old = events["time"].to_numpy() < horizon - 25 * HOUR
        return pa.concat_tables([super().compact(events.filter(old), horizon, zone), events.filter(~old)])

    def typed(self, column: Column) -> Ragged:
        if self.input:
            return super().typed(column)
        times = parse_event_times(column, self.timezone, self.time_format).cast(pa.int64())
        column.refuse_rows(to_mask(times.is_null()), "are missing", "Every event of a timeline needs its time.")
        return Ragged(times, np.ones(len(times), np.int64), False)

    def completed(self, values: Ragged, column: Column) -> Ragged:
        return super().completed(values, column) if self.input else values

    def encode(self, values: Ragged, origin: Column) -> pa.Array:
        return super().encode(values, origin) if self.input else values.values
