"""`count`, `sum` and `rate`: figures over a key's earlier events, within a window of time or for all time."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from features.columns.column import Column
from features.columns.days import day_numbers, day_span
from features.columns.ragged import to_mask
from features.columns.times import SECOND
from features.operators.point_in_time.base import MIN_INT64, PointInTimeFeature
from features.runtime.compiled import compiled

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class WindowFeature(PointInTimeFeature):
    window: str | None = Field(None, pattern=r"^[1-9]\d{0,4}[smhd]$")

    gives: ClassVar[Literal["numbers"]] = "numbers"

    @property
    def _span(self) -> int:
        return int(self.window[:-1]) * SECONDS_PER_UNIT[self.window[-1]] * SECOND if self.window else 0

    @property
    def _whole_days(self) -> int:
        """The window in calendar days, if it moves a day at a time."""
        return int(self.window[:-1]) if self.window and self.window[-1] == "d" and self.refresh == "daily" else 0

    def payload(self, inputs: Sequence[Column], rows: int) -> dict[str, pa.Array]:
        numbers = inputs[0].number() if inputs else pa.repeat(0.0, rows)
        return {"count": pa.array(to_mask(numbers.is_valid()).astype(np.float64)), "sum": numbers.fill_null(0.0)}

    def earliest(self, times: np.ndarray, day: date, zone: str) -> np.ndarray:
        if not self.window:
            return np.full(len(times), MIN_INT64)
        if self._whole_days:
            return np.full(len(times), day_span(day - timedelta(self._whole_days), zone)[0])
        return (times if self.refresh == "event" else np.full(len(times), day_span(day, zone)[0])) - self._span

    def totals(self, events: pa.Table, column: str, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return _totals(*(np.array(events[name]) for name in ("key", column)), starts, stops)

    def compact(self, events: pa.Table, horizon: int, zone: str) -> pa.Table:
        if self.window:
            events = events.filter(events["time"].to_numpy() >= horizon - self._span)
            if not self._whole_days:
                return events
        keys, times = events["key"].to_numpy(), events["time"].to_numpy()
        days = day_numbers(pa.array(times), zone).to_numpy() if self.window else np.zeros(len(keys))
        starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (days[1:] != days[:-1]))[: len(keys)])
        sums = {name: np.add.reduceat(events[name].to_numpy(), starts) for name in ("count", "sum")}
        return pa.table({"key": keys[starts], "time": times[starts]} | sums)


class CountFeature(WindowFeature):
    arity: ClassVar[tuple[int, int]] = (0, 0)

    def read(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        return pa.array(self.totals(events, "count", starts, stops))


class SumFeature(WindowFeature):
    def read(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        return pa.array(self.totals(events, "sum", starts, stops))


class RateFeature(WindowFeature):
    """The mean, as if `smoothing` more events had had the value `prior`."""

    prior: float = 0
    smoothing: float = Field(0, ge=0)

    def read(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        count = self.totals(events, "count", starts, stops) + self.smoothing
        total = self.totals(events, "sum", starts, stops) + self.smoothing * self.prior
        return pa.array(total / np.where(count > 0, count, 1), mask=count == 0)


@compiled
def _totals(keys: np.ndarray, values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    # Running sums begin anew at each key, and keep what rounding drops. So neither another key's events, nor a huge
    # value that has left the window, shows in a total.
    high, low = values.copy(), np.zeros(len(values))
    for i in range(1, len(values)):
        if keys[i] == keys[i - 1]:
            high[i] = high[i - 1] + values[i]
            added = high[i] - high[i - 1]
            low[i] = low[i - 1] + (high[i - 1] - (high[i] - added)) + (values[i] - added)
    totals = np.zeros(len(starts))
    for row in range(len(starts)):
        before, last = starts[row] - 1, stops[row] - 1
        if last > before:
            inside = before >= 0 and keys[before] == keys[last]
            totals[row] = (high[last] - high[before]) + (low[last] - low[before]) if inside else high[last] + low[last]
    return totals
