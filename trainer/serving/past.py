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

    def times(self, raw: pa.Table, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A row without a time is taken to be at the start of the day after the state's."""
        clock, first = self.clock, self.clock.day + timedelta(1)
        now = day_span(first, clock.zone)[0]
        if clock.column not in raw.column_names:
            return np.full(len(raw), now), np.full(len(raw), number_of(first))
        column = Column.of(raw, str(clock.column))
        times = event_times(column, clock.zone, clock.pattern).cast(pa.int64()).fill_null(now)
        fix = (
            f"The model's {name} has the events up to then, and would leak their future. Bring a column {name}, "
            f"or leave out {clock.column} to score them as of {first}."
        )
        column.refuse_rows(times.to_numpy() < now, f"are times of {clock.day} or earlier", fix)
        return times.to_numpy(), day_numbers(times, clock.zone).to_numpy()
