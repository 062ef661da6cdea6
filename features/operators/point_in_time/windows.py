"""`count`, `sum` and `rate`: aggregates of a key's earlier events, within a window of time or over all time."""

from collections.abc import Sequence
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
from pydantic import Field

from features.columns.column import Column
from features.columns.days import day_numbers, day_span
from features.columns.ragged import to_mask
from features.columns.times import SECOND
from features.operators.point_in_time.base import PointInTimeFeature
from features.runtime.compiled import compiled

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def duration_to_micros(duration: str) -> int:
    """Converts a duration such as `30m` or `7d`."""
    return int(duration[:-1]) * SECONDS_PER_UNIT[duration[-1]] * SECOND


class WindowFeature(PointInTimeFeature):
    """A windowed aggregate. Each event has a `count` and a `sum`, so that compaction can merge several into one."""

    window: str | None = Field(None, pattern=r"^[1-9]\d{0,4}[smhd]$")
    """How far back to look, in `s`, `m`, `h` or `d`, such as `6h` or `7d`. If unset, all earlier events count. The
    window ends at the start of the row's day, or with `refresh: event` at the row's time.
    """

    output_kind = "numbers"

    @property
    def _calendar_days(self) -> int | None:
        """The window's length in days, if it moves a whole day at a time."""
        if self.window and self.window.endswith("d") and self.refresh == "daily":
            return int(self.window[:-1])
        return None

    def event_payload(self, inputs: Sequence[Column], row_count: int) -> dict[str, pa.Array]:
        numbers = inputs[0].number() if inputs else pa.repeat(0.0, row_count)
        return {"count": pa.array(to_mask(numbers.is_valid()).astype(np.float64)), "sum": numbers.fill_null(0.0)}

    def window_starts(self, times: np.ndarray, day: date, zone: str) -> np.ndarray:
        if not self.window:
            return super().window_starts(times, day, zone)
        if self._calendar_days:
            return np.full(len(times), day_span(day - timedelta(self._calendar_days), zone)[0])
        window_ends = times if self.refresh == "event" else np.full(len(times), day_span(day, zone)[0])
        return window_ends - duration_to_micros(self.window)

    def compact(self, events: pa.Table, horizon: int, zone: str) -> pa.Table:
        """Drops events that have left the window. Merges the rest by key, or by key and day, where that is exact."""
        if self.window:
            events = events.filter(events["time"].to_numpy() >= horizon - duration_to_micros(self.window))
            if not self._calendar_days:
                return events
        keys = events["key"].to_numpy()
        times = events["time"].to_numpy()
        days = day_numbers(pa.array(times), zone).to_numpy() if self.window else np.zeros(len(keys))
        starts_group = np.ones(len(keys), bool)
        starts_group[1:] = (keys[1:] != keys[:-1]) | (days[1:] != days[:-1])
        starts = np.flatnonzero(starts_group)
        totals = {name: np.add.reduceat(events[name].to_numpy(), starts) for name in ("count", "sum")}
        return pa.table({"key": keys[starts], "time": times[starts]} | totals)


class CountFeature(WindowFeature):
    """The number of a key's earlier events. It takes no `input`.

    ```yaml
    features:
      user_views: {type: count, by: user, window: 7d, normalizer: log1p}
    ```
    """

    type_name = "count"
    arity = (0, 0)

    def aggregate(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        return pa.array(_sum_column(events, "count", starts, stops))


class SumFeature(WindowFeature):
    """The sum of `input` over a key's earlier events. The input can be a column, a feature, a label or an outcome.

    ```yaml
    features:
      user_clicks: {type: sum, input: click, by: user, window: 30d, normalizer: log1p}
    ```
    """

    type_name = "sum"
    accepts_outcome_input = True

    def aggregate(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        return pa.array(_sum_column(events, "sum", starts, stops))


class RateFeature(WindowFeature):
    """The smoothed mean of `input` over a key's earlier events, such as an item's click-through rate.

    It is `(sum + smoothing * prior) / (count + smoothing)`, and is missing if the divisor is 0. If the input is an
    outcome, the sum is over the outcomes and the count is over the source's events.

    ```yaml
    features:
      item_ctr: {type: rate, input: click, by: item, window: 7d, smoothing: 20, prior: 0.1}
    ```
    """

    prior: float = 0
    """The rate to assume for a key without events, such as the overall click-through rate. It needs `smoothing`."""
    smoothing: float = Field(0, ge=0)
    """How many events the `prior` is worth. A higher value keeps rare keys closer to the prior."""

    type_name = "rate"
    accepts_outcome_input = True
    divides_by_event_count = True

    def aggregate(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        count = _sum_column(events, "count", starts, stops) + self.smoothing
        total = _sum_column(events, "sum", starts, stops) + self.smoothing * self.prior
        return pa.array(total / np.where(count > 0, count, 1), mask=count == 0)


def _sum_column(events: pa.Table, column: str, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return _sum_ranges(np.array(events["key"]), np.array(events[column]), starts, stops)


@compiled
def _sum_ranges(keys: np.ndarray, values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Sums each `values[starts[i]:stops[i]]`, which lies within one key, as a difference of prefix sums.

    The prefix sums restart at each key, and are compensated for rounding. So neither another key's events, nor a huge
    value that has left the window, shows in a total.
    """
    prefix = values.copy()
    error = np.zeros(len(values))
    for i in range(1, len(values)):
        if keys[i] == keys[i - 1]:
            prefix[i] = prefix[i - 1] + values[i]
            added = prefix[i] - prefix[i - 1]
            error[i] = error[i - 1] + (prefix[i - 1] - (prefix[i] - added)) + (values[i] - added)
    totals = np.zeros(len(starts))
    for row in range(len(starts)):
        before = starts[row] - 1
        last = stops[row] - 1
        if last <= before:
            continue
        if before >= 0 and keys[before] == keys[last]:
            totals[row] = (prefix[last] - prefix[before]) + (error[last] - error[before])
        else:
            totals[row] = prefix[last] + error[last]
    return totals
