"""Point-in-time state, carried forward from the store's with the functions that the Spark job uses."""

from collections.abc import Mapping
from datetime import date

import numpy as np
import pyarrow as pa

from features.columns.days import day_from_number, day_numbers, day_span
from features.columns.hashing import NO_KEY
from features.columns.times import HOUR
from features.engine.point_in_time import (
    compact_events,
    counted_events,
    empty_events,
    events_for_keys,
    scatter_values,
    sort_events,
    values_for_day,
)
from features.operators.point_in_time.base import MIN_INT64, PointInTimeFeature
from features.runtime.errors import RecmillError
from features.store.chains import ChainFiles
from features.store.manifest import Manifest
from features.store.store import Store

FOLD_EVENTS = 32_768
"""So many recent events, or a sixteenth of the settled ones, are folded into those."""


class StreamFeatureState:
    """One feature's. Events from before the `horizon` are compacted, so that a popular key costs little to look up."""

    def __init__(
        self, feature: PointInTimeFeature, zone: str, lateness: int, events: pa.Table, settled: int, horizon: int
    ):
        self.feature, self.zone, self.lateness, self.horizon = feature, zone, lateness, horizon
        self.settled, self.recent = events[:settled], events[settled:]

    @property
    def events(self) -> pa.Table:
        return pa.concat_tables([self.settled, self.recent])

    def advance(self, rows: pa.Table, day: date) -> tuple[pa.Array, int]:
        """The values of a day's rows, which then count as events; and how many came too late to have one."""
        feature, keys, times = self.feature, rows["key"].to_numpy(), rows["time"].to_numpy()
        keyed = np.flatnonzero(keys != NO_KEY)
        earlier = pa.concat_tables(events_for_keys(own, keys[keyed]) for own in (self.settled, self.recent))
        if feature.refresh == "daily":
            earlier = earlier.filter(earlier["time"].to_numpy() < day_span(day, self.zone)[0])
        rows, on_time = rows.take(keyed), np.flatnonzero(times[keyed] >= self.horizon)
        found = pa.concat_arrays(list(values_for_day(feature, earlier, rows, day, self.zone))).take(on_time)
        self.recent = sort_events(pa.concat_tables([self.recent, counted_events(rows)]))
        if len(self.recent) > max(FOLD_EVENTS, len(self.settled) // 16):
            # By the median, which no stray clock can move.
            self.fold(int(np.median(self.recent["time"].to_numpy())) - self.lateness)
        return scatter_values([found], keyed[on_time], len(keys)), len(keyed) - len(on_time)

    def fold(self, horizon: int) -> None:
        """Rows from then on keep their values. Their own day's events stay apart from those of the days before."""
        self.horizon, events = max(self.horizon, horizon), sort_events(self.events)
        midnight = day_span(day_from_number(day_numbers(pa.array([self.horizon]), self.zone)[0].as_py()), self.zone)[0]
        times, reach = events["time"].to_numpy(), midnight if self.feature.refresh == "daily" else self.horizon
        reach -= 2 * HOUR * (self.feature.refresh == "daily")  # a window of days is longer when the clocks go back
        spans = times < midnight, (times >= midnight) & (times < self.horizon)
        old = [self.feature.compact(events.filter(own), reach, self.zone) for own in spans if own.any()]
        self.settled = sort_events(pa.concat_tables([*old, events.filter(times >= self.horizon)]))
        self.recent = self.settled[:0]


def load_feature_states(
    features: Mapping[str, PointInTimeFeature], store: Store, day: Manifest | None, since: int, zone: str, lateness: int
) -> dict[str, StreamFeatureState]:
    """As it stood at `since`, which is within the day or at its end."""
    found = {}
    for name, feature in features.items():
        if not (day and name in day.past and (chain := day.past[name].chain)):
            raise RecmillError(
                f"The store no longer has the events of {name} up to the model's last day. Train and promote a newer "
                "model, or raise retention.days."
            )
        files = ChainFiles(store.root / "past" / name)
        links = (link for part in range(feature.parts) for link in files.read_chain(chain, part))
        events = compact_events(feature, pa.concat_tables([empty_events(feature), *links]), day.day, zone)
        events = events.filter(events["time"].to_numpy() < since)
        found[name] = StreamFeatureState(feature, zone, lateness, events, len(events), MIN_INT64)
        found[name].fold(since)
    return found
