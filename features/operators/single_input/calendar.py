"""`calendar`: a part of a time, such as its hour or weekday, as an id counted from 0."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.times import TimeFormat, TimeZone, parse_event_times
from features.operators.base import Feature, FeatureEntry


class _CalendarPart(NamedTuple):
    extract: Callable[[pa.Array], pa.Array]
    first_value: int
    """The lowest value that `extract` returns."""
    id_count: int


_PARTS = {
    "minute": _CalendarPart(pc.minute, 0, 60),
    "hour": _CalendarPart(pc.hour, 0, 24),
    "weekday": _CalendarPart(pc.day_of_week, 0, 7),
    "weekend": _CalendarPart(lambda times: pc.greater_equal(pc.day_of_week(times), 5).cast(pa.int64()), 0, 2),
    "day": _CalendarPart(pc.day, 1, 31),
    "week": _CalendarPart(pc.iso_week, 1, 53),
    "month": _CalendarPart(pc.month, 1, 12),
    "quarter": _CalendarPart(pc.quarter, 1, 4),
}


class CalendarFeature(Feature):
    """A part of a time, such as its hour or weekday, as an id. If `input` is unset, it reads the event's time.

    The table gets one row for each possible value, so the feature needs no `zch` or vocabulary.

    ```yaml
    features:
      hour: {type: calendar, part: hour}
    ```
    """

    part: Literal["minute", "hour", "weekday", "weekend", "day", "week", "month", "quarter"]
    """The part of the time to use, counted from 0. Monday is `weekday` 0, `weekend` is 1 on Saturday and Sunday, `day`
    is the day of the month, and `week` is the ISO week.
    """
    timezone: TimeZone = "UTC"
    """The time zone in which the part is taken. If unset, `source.timezone` is used."""
    time_format: TimeFormat | None = None
    """How the input is written, as for `source.time_format`. If unset, the event's time is read as the source says, and
    the format of any other column is detected.
    """

    type_name = "calendar"
    output_kind = "ids"
    varies_with_time = True

    @classmethod
    def with_source_defaults(cls, name: str, entry: FeatureEntry, source: Mapping[str, Any]) -> FeatureEntry:
        """Defaults the input to the event's time. The source's `time_format` is inherited only for that column."""
        entry = {"input": source.get("time") or name} | entry
        inherited = ("timezone", "time_format") if entry["input"] == source.get("time") else ("timezone",)
        return {key: source[key] for key in inherited if key in source} | entry

    @property
    def id_count(self) -> int | None:
        return self.num_buckets if self.encodes_ids else _PARTS[self.part].id_count

    def compute(self, inputs: Sequence[Column]) -> Column:
        (column,) = inputs
        times = parse_event_times(column, self.timezone, self.time_format).cast(pa.timestamp("us", self.timezone))
        part = _PARTS[self.part]
        return column.with_values(pc.subtract(part.extract(times), part.first_value))
