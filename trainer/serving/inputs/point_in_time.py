"""Computes point-in-time features for scoring, from the state after the store's newest day, which an export carries."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from time import time

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.columns.column import Column
from features.columns.days import day_from_number, day_numbers, day_span, day_to_number
from features.columns.hashing import NO_KEY
from features.columns.times import SECOND, parse_event_times
from features.engine.feature_engine import FeatureEngine
from features.engine.point_in_time import scatter_values, values_as_of
from trainer.serving.stored.export import StateClock


@dataclass(frozen=True)
class PointInTimeState:
    """Computes point-in-time features for rows of the state's last day or later.

    The state holds the last day's events unaggregated, so they can be left out for a row of that day. All times are
    microseconds since the epoch.
    """

    clock: StateClock
    events: Mapping[str, pa.Table]
    """The state of each point-in-time feature."""
    live: bool = False
    """Whether a row without a time is taken to happen now, as a request does. Its day may then be the state's last."""

    def __call__(self, engine: FeatureEngine, name: str) -> pa.Array:
        """Returns the value of the feature `name` for each of the engine's rows."""
        feature = engine.features.point_in_time[name]
        keys = engine.keys(name)
        times, days = self.times_and_days(engine.raw, name)
        # As in training, a row sees no event of its own day.
        start, end = self.last_day_span
        times = np.where(times < end, start, times)
        keyed_rows = np.flatnonzero(keys != NO_KEY)
        by_day = split_by_group(keyed_rows, days[keyed_rows])
        state = self.events[name]
        zone = self.clock.zone
        values = [
            values_as_of(feature, state, keys[row_indices], times[row_indices], day_from_number(day), zone)
            for day, row_indices in by_day
        ]
        return scatter_values(
            values, np.concatenate([keyed_rows[:0], *(row_indices for _, row_indices in by_day)]), len(keys)
        )

    @cached_property
    def last_day_span(self) -> tuple[int, int]:
        """The start and the end of the state's last day."""
        return day_span(self.clock.day, self.clock.zone)

    @property
    def default_day(self) -> date:
        """The day of a row without a time: the day after the state's last day, unless that last day is under way."""
        under_way = self.live and time() * SECOND < self.last_day_span[1]
        return self.clock.day if under_way else self.clock.day + timedelta(1)

    @property
    def default_time(self) -> int:
        """The time of a row that gives none: the start of the `default_day`."""
        return day_span(self.default_day, self.clock.zone)[0]

    def parse_times(self, raw: pa.Table) -> pa.Array:
        """Returns each row's time, or null where it gives none."""
        clock = self.clock
        if clock.column not in raw.column_names:
            return pa.nulls(len(raw), pa.int64())
        return parse_event_times(Column.of(raw, str(clock.column)), clock.zone, clock.pattern).cast(pa.int64())

    def times_and_days(self, raw: pa.Table, name: str, columns: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's time, or the `default_time`, and its day number.

        Raises for rows from before the state's last day. The error asks the user to supply the feature `name`, or the
        columns that the text `columns` lists.
        """
        clock, default_day = self.clock, self.default_day
        default_time = day_span(default_day, clock.zone)[0]
        if clock.column not in raw.column_names:
            return np.full(len(raw), default_time), np.full(len(raw), day_to_number(default_day))
        column = Column.of(raw, str(clock.column))
        times = self.parse_times(raw).fill_null(default_time)
        fix = (
            f"The model's {name} has later events, and would leak their future. Bring "
            f"{columns or f'a column {name}'}, or leave out {clock.column} to score them as of {default_day}."
        )
        column.refuse_rows(times.to_numpy() < self.last_day_span[0], f"are times before {clock.day}", fix)
        return times.to_numpy(), day_numbers(times, clock.zone).to_numpy()
