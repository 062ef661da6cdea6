"""`calendar`: a part of a time, as an id counted from 0."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.times import parse_event_times
from features.config.source import TimeFormat, TimeZone
from features.operators.base import Feature

# Each part's function, the first value that this gives, and how many there are.
PARTS = {
    "minute": (pc.minute, 0, 60),
    "hour": (pc.hour, 0, 24),
    "weekday": (pc.day_of_week, 0, 7),
    "weekend": (lambda times: pc.greater_equal(pc.day_of_week(times), 5).cast(pa.int64()), 0, 2),
    "day": (pc.day, 1, 31),
    "week": (pc.iso_week, 1, 53),
    "month": (pc.month, 1, 12),
    "quarter": (pc.quarter, 1, 4),
}


class CalendarFeature(Feature):
    part: Literal["minute", "hour", "weekday", "weekend", "day", "week", "month", "quarter"]
    timezone: TimeZone = "UTC"
    time_format: TimeFormat | None = None

    gives: ClassVar[Literal["ids"]] = "ids"

    @property
    def id_count(self) -> int | None:
        return self.num_buckets if self.encodes_ids else PARTS[self.part][2]

    def compute(self, inputs: Sequence[Column]) -> Column:
        times = parse_event_times(inputs[0], self.timezone, self.time_format).cast(pa.timestamp("us", self.timezone))
        function, first, _ = PARTS[self.part]
        return inputs[0].holding(pc.subtract(function(times), first))
