"""Point-in-time features in scoring: from the state after the store's newest day, which travels with the model."""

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


@dataclass(frozen=True)
class Clock:
    """How rows tell their time, and the last day that the state has."""

    column: str | None
    pattern: str | None
    zone: str
    day: date


@dataclass(frozen=True)
class PastState:
    """It serves rows of its last day and later. It has that day's events one by one, so it can leave them out."""

    clock: Clock
    events: Mapping[str, pa.Table]
    live: bool = False
    """Whether a row without a time is of the present, as a request is, and so may be of the state's last day."""

    def __call__(self, evaluation: FeatureEngine, name: str) -> pa.Array:
        feature, keys = evaluation.features.point_in_time[name], evaluation.keys(name)
        times, days = self.times(evaluation.raw, name)
        # As in training, a row sees no event of its own day.
        start, end = self.last_day_span
        times = np.where(times < end, start, times)
        keyed = np.flatnonzero(keys != NO_KEY)
        groups, state, zone = split_by_group(keyed, days[keyed]), self.events[name], self.clock.zone
        found = [values_as_of(feature, state, keys[own], times[own], day_from_number(day), zone) for day, own in groups]
        return scatter_values(found, np.concatenate([keyed[:0], *(own for _, own in groups)]), len(keys))

    @cached_property
    def last_day_span(self) -> tuple[int, int]:
        return day_span(self.clock.day, self.clock.zone)

    @property
    def default_day(self) -> date:
        """That of a row without a time: the day after the state's last, once that has ended."""
        under_way = self.live and time() * SECOND < self.last_day_span[1]
        return self.clock.day if under_way else self.clock.day + timedelta(1)

    @property
    def beginning(self) -> int:
        """Of the `default_day`."""
        return day_span(self.default_day, self.clock.zone)[0]

    def given_times(self, raw: pa.Table) -> pa.Array:
        clock = self.clock
        if clock.column not in raw.column_names:
            return pa.nulls(len(raw), pa.int64())
        return parse_event_times(Column.of(raw, str(clock.column)), clock.zone, clock.pattern).cast(pa.int64())

    def times(self, raw: pa.Table, name: str, columns: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each row's time, and the number of its day. A row without a time is at the start of the `default_day`."""
        clock, default_day = self.clock, self.default_day
        beginning = day_span(default_day, clock.zone)[0]
        if clock.column not in raw.column_names:
            return np.full(len(raw), beginning), np.full(len(raw), day_to_number(default_day))
        column, times = Column.of(raw, str(clock.column)), self.given_times(raw).fill_null(beginning)
        fix = (
            f"The model's {name} has later events, and would leak their future. Bring "
            f"{columns or f'a column {name}'}, or leave out {clock.column} to score them as of {default_day}."
        )
        column.refuse_rows(times.to_numpy() < self.last_day_span[0], f"are times before {clock.day}", fix)
        return times.to_numpy(), day_numbers(times, clock.zone).to_numpy()
