"""The base class of point-in-time features, which aggregate the earlier events of a row's key.

A subclass says what to keep of each event, how to aggregate a range of events, and how to compact old events.
Events are a table of `key`, `time` in microseconds, and the columns of `event_payload`, sorted by key and time.
"""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from features.columns.column import Column
from features.operators.base import Feature
from features.runtime.sections import Names
from features.sql.evaluation import parse_for_arrow
from features.sql.expression import Expression

MIN_INT64 = np.iinfo(np.int64).min
"""Sorts before every time and every rank."""


class PointInTimeFeature(Feature):
    """A feature that is computed from the earlier events that have the same `by` key as the row.

    It never sees the row itself or a later event, so its `input` and `where` can read a label without leaking it.
    """

    by: Names = Field(min_length=1)
    """The column or columns to group events by, such as the user id. A row without this key gets a missing value."""
    of: str | None = None
    """The name of an outcome whose events the feature reads instead of the source's. `by`, `input` and `where` then
    name columns of that table; its key columns go by the names that the source has for them.
    """
    where: str | None = None
    """A condition that selects the events to use, such as `click = 1`, in the subset of Spark SQL that features use."""
    refresh: Literal["daily", "event"] = "daily"
    """How fresh the value is in serving. Training computes it in the same way.

    - `daily`: a row sees only the events of earlier days. The model carries these values, so a request needs only the
      `by` key.
    - `event`: a row sees every event before its time. Every request must then supply the value.
    """
    ties: Literal["exclude", "source_order"] = "exclude"
    """With `refresh: event`, what to do with events that have exactly the row's time: `exclude` them, or with
    `source_order` use those that come before the row in the source.
    """
    parts: int = Field(4, gt=0, le=100_000)
    """How many Spark tasks share the keys. A task holds its keys' state and one day of their events in memory."""

    varies_with_time = True
    days_between_snapshots: ClassVar[int | None] = None
    """The days between two snapshots of its stored state, or None for the store's default."""
    accepts_outcome_input: ClassVar[bool] = False
    """Whether `input` may be an outcome, whose values are added up as they arrive."""
    divides_by_event_count: ClassVar[bool] = False
    """Whether the source's events must be counted even if `input` is an outcome, as for a rate."""

    @model_validator(mode="after")
    def _check_point_in_time_options(self) -> Self:
        if self.sequence:
            raise ValueError("sequence does not apply to a point-in-time feature. A history is already a sequence.")
        if self.where:
            parse_for_arrow(self.where, "where")
        return self

    @cached_property
    def filter(self) -> Expression | None:
        """`where`, parsed."""
        return parse_for_arrow(self.where, "where") if self.where else None

    @property
    def filter_columns(self) -> list[str]:
        """The columns and features that `where` reads."""
        return self.filter.columns if self.filter else []

    def compute(self, inputs: Sequence[Column]) -> Column:
        """Returns its one input, which is already the value: the result of `aggregate`, or what a request supplied."""
        return inputs[0]

    def event_payload(self, inputs: Sequence[Column], row_count: int) -> dict[str, pa.Array]:
        """Returns the columns to keep for `row_count` events, besides their keys and times."""
        raise NotImplementedError

    def window_starts(self, times: np.ndarray, day: date, zone: str) -> np.ndarray:
        """Returns, for rows of `day` at `times`, the earliest time of an event that counts."""
        return np.full(len(times), MIN_INT64)

    def aggregate(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        """Returns a value for each range `events[starts[i]:stops[i]]`."""
        raise NotImplementedError

    def compact(self, events: pa.Table, horizon: int, zone: str) -> pa.Table:
        """Given events from before the time `horizon`, returns fewer that give any later row the same value."""
        raise NotImplementedError
