"""The `outcomes:` section: events of other tables that become the labels of earlier rows, once a window has closed."""

import json
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from features.columns.days import day_from_number, day_numbers, day_span, day_to_number
from features.columns.times import SECOND, TimeFormat
from features.config.source import KeyedTableSpec
from features.config.spec_diff import OUTCOME_PREFIX
from features.operators.point_in_time.windows import SECONDS_PER_UNIT
from features.runtime.compiled import compiled
from features.runtime.sections import Names
from features.sql.evaluation import parse_for_arrow
from features.sql.expression import Expression

"""Begins what stands for an outcome among the labels' expressions."""
STRAY = timedelta(2)
"""A row whose time is further from its partition's day takes no outcome, and its label stays null."""
NEVER_CLOSES = np.iinfo(np.int32).max
TOUCH_RECORD = np.dtype(
    [("key", np.int64), ("time", np.int64), ("day", np.int64), ("row_id", np.int64), ("place", np.int64)]
)
OUTCOME_RECORD = np.dtype([("key", np.int64), ("time", np.int64), ("day", np.int64), ("value", np.float64)])
Span = Annotated[str, Field(pattern=r"^\d{1,5}[smhd]$")]


def _micros(span: str) -> int:
    return int(span[:-1]) * SECONDS_PER_UNIT[span[-1]] * SECOND


def outcome_key_column(name: str) -> str:
    """Where a partition has the key on which its rows take an outcome."""
    return f"{name}__on"


class OutcomeSpec(KeyedTableSpec):
    time: str
    time_format: TimeFormat | None = None
    arrived: str | None = None
    window: Span
    grace: Span = "0s"
    touch: Literal["last", "first"] = "last"
    where: str | None = None
    value: str | None = None
    unique: Names = Field([])
    parts: int = Field(4, gt=0, le=100_000)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not 0 < self.reach <= self.delay <= _micros("366d"):
            raise ValueError("window must be over 0, and with grace at most 366d.")
        _ = self.filter
        return self

    @cached_property
    def filter(self) -> Expression | None:
        return parse_for_arrow(self.where, "where") if self.where else None

    @property
    def reach(self) -> int:
        return _micros(self.window)

    @property
    def delay(self) -> int:
        """From a row's time until its label is known."""
        return self.reach + _micros(self.grace)

    @property
    def as_label(self) -> str:
        return OUTCOME_PREFIX + json.dumps(self.data_spec() | {"key": list(self.key.items())}, sort_keys=True)


@dataclass(frozen=True)
class LabelWindows:
    """When the windows of one day's rows close."""

    day: date
    delay: int
    zone: str

    @property
    def usual(self) -> tuple[int, int]:
        """The first time that is no stray, and the last."""
        return day_span(self.day - STRAY, self.zone)[0], day_span(self.day + STRAY, self.zone)[1] - 1

    def days(self, times: np.ndarray) -> np.ndarray:
        """The number of the day with whose logs each row's label is known."""
        first, last = self.usual
        days = day_numbers(pa.array(np.clip(times, first, last) + self.delay), self.zone).to_numpy()
        return np.where((times >= first) & (times <= last), np.maximum(days, day_to_number(self.day)), NEVER_CLOSES)

    def span(self, earliest: int, latest: int) -> tuple[date, date]:
        """The first and the last such day, for rows between these times."""
        first, last = self.days(np.clip([earliest, latest], *self.usual))
        return day_from_number(first), day_from_number(last)


def attribute_outcomes(
    touches: np.ndarray, outcomes: np.ndarray, reach: int, first: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The touch that each outcome goes to, and the outcomes that have one.

    A touch must have the outcome's key, be no later than it, be within `reach` of it, and have been logged by its day.
    """
    touches = touches[np.lexsort([touches[name] for name in ("row_id", "day", "time", "key")])]
    given = [np.ascontiguousarray(own[name]) for own in (touches, outcomes) for name in ("key", "time", "day")]
    chosen = _chosen(*given, reach, first)
    return touches[chosen[chosen >= 0]], outcomes[chosen >= 0]


@compiled
def _chosen(
    keys: np.ndarray,
    times: np.ndarray,
    days: np.ndarray,
    key: np.ndarray,
    time: np.ndarray,
    day: np.ndarray,
    reach: int,
    first: bool,
) -> np.ndarray:
    chosen = np.full(len(key), -1)
    for n in range(len(key)):
        low, high = np.searchsorted(keys, key[n]), np.searchsorted(keys, key[n], "right")
        start = low + np.searchsorted(times[low:high], time[n] - reach)
        stop = low + np.searchsorted(times[low:high], time[n], "right")
        for step in range(stop - start):
            if days[place := start + step if first else stop - 1 - step] <= day[n]:
                chosen[n] = place
                break
    return chosen
