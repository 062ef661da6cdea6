"""Point-in-time features in scoring: from the state after the store's newest day, which travels with the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from features.evaluation import NO_KEY, Evaluation
from features.point_in_time import as_of, in_place
from features.ragged import grouped
from features.times import day_numbers, day_of, day_span, event_times, number_of
from features.values import Column


@dataclass(frozen=True)
class Clock:
    """How rows tell their time, and the last day that the state has."""

    column: str | None
    pattern: str | None
    zone: str
    day: date


@dataclass(frozen=True)
class PastState:
    clock: Clock
    events: Mapping[str, pa.Table]

    def __call__(self, evaluation: Evaluation, name: str) -> pa.Array:
        feature, keys = evaluation.features.past[name], evaluation.keys(name)
        times, days = self.times(evaluation.raw, name)
        keyed = np.flatnonzero(keys != NO_KEY)
        groups, state, zone = grouped(keyed, days[keyed]), self.events[name], self.clock.zone
        found = [as_of(feature, state, keys[own], times[own], day_of(day), zone) for day, own in groups]
        return in_place(found, np.concatenate([keyed[:0], *(own for _, own in groups)]), len(keys))

    @property
    def beginning(self) -> int:
        """Of the day after the state's."""
        return day_span(self.clock.day + timedelta(1), self.clock.zone)[0]

    def given_times(self, raw: pa.Table) -> pa.Array:
        clock = self.clock
        if clock.column not in raw.column_names:
            return pa.nulls(len(raw), pa.int64())
        return event_times(Column.of(raw, str(clock.column)), clock.zone, clock.pattern).cast(pa.int64())

    def times(self, raw: pa.Table, name: str, columns: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A row without a time is taken to be at the start of the day after the state's."""
        clock, first, now = self.clock, self.clock.day + timedelta(1), self.beginning
        if clock.column not in raw.column_names:
            return np.full(len(raw), now), np.full(len(raw), number_of(first))
        column, times = Column.of(raw, str(clock.column)), self.given_times(raw).fill_null(now)
        fix = (
            f"The model's {name} has the events up to then, and would leak their future. Bring "
            f"{columns or f'a column {name}'}, or leave out {clock.column} to score them as of {first}."
        )
        column.refuse_rows(times.to_numpy() < now, f"are times of {clock.day} or earlier", fix)
        return times.to_numpy(), day_numbers(times, clock.zone).to_numpy()
