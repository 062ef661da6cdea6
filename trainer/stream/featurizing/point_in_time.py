"""Carries point-in-time features forward from the store's state, with the functions that the Spark job uses."""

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

MIN_EVENTS_TO_COMPACT = 32_768


def should_compact(recent: pa.Table, settled: pa.Table) -> bool:
    """Returns whether there are enough recent events to be worth merging into the settled ones."""
    return len(recent) > max(MIN_EVENTS_TO_COMPACT, len(settled) // 16)


class StreamFeatureState:
    """The past events of one point-in-time feature, in a large sorted table `settled` and a small one, `recent`.

    Events before the time `horizon` are compacted, so that a popular key is cheap to look up. The horizon follows the
    newest events at a distance of `lateness`. Both are in microseconds.
    """

    def __init__(
        self, feature: PointInTimeFeature, zone: str, lateness: int, events: pa.Table, settled_count: int, horizon: int
    ) -> None:
        self.feature, self.zone, self.lateness, self.horizon = feature, zone, lateness, horizon
        self.settled, self.recent = events[:settled_count], events[settled_count:]

    @property
    def events(self) -> pa.Table:
        """The settled events and then the recent ones, as a checkpoint stores them."""
        return pa.concat_tables([self.settled, self.recent])

    def advance(self, rows: pa.Table, day: date) -> tuple[pa.Array, int]:
        """Computes the feature for rows of one day, and then adds them to the events.

        Returns each row's value, and how many rows got none because they are from before the horizon.
        """
        keys, times = rows["key"].to_numpy(), rows["time"].to_numpy()
        keyed = np.flatnonzero(keys != NO_KEY)
        earlier = pa.concat_tables(events_for_keys(events, keys[keyed]) for events in (self.settled, self.recent))
        if self.feature.refresh == "daily":
            earlier = earlier.filter(earlier["time"].to_numpy() < day_span(day, self.zone)[0])
        rows, on_time = rows.take(keyed), np.flatnonzero(times[keyed] >= self.horizon)
        values = pa.concat_arrays(list(values_for_day(self.feature, earlier, rows, day, self.zone))).take(on_time)
        self.recent = sort_events(pa.concat_tables([self.recent, counted_events(rows)]))
        if should_compact(self.recent, self.settled):
            # One event with a wrong clock cannot move the median.
            self.compact(int(np.median(self.recent["time"].to_numpy())) - self.lateness)
        return scatter_values([values], keyed[on_time], len(keys)), len(keyed) - len(on_time)

    def compact(self, horizon: int) -> None:
        """Settles all events, and compacts those before `horizon`. No row from then on gets another value for it."""
        self.horizon = max(self.horizon, horizon)
        events = sort_events(self.events)
        times = events["time"].to_numpy()
        horizon_day = day_from_number(day_numbers(pa.array([self.horizon]), self.zone)[0].as_py())
        midnight = day_span(horizon_day, self.zone)[0]
        # A window of whole days is longer when the clocks go back, hence the two hours.
        earliest_lookup = midnight - 2 * HOUR if self.feature.refresh == "daily" else self.horizon
        # The events of the horizon's day are compacted apart from earlier ones, as daily values must not see them.
        masks = times < midnight, (times >= midnight) & (times < self.horizon)
        compacted = [
            self.feature.compact(events.filter(mask), earliest_lookup, self.zone) for mask in masks if mask.any()
        ]
        self.settled = sort_events(pa.concat_tables([*compacted, events.filter(times >= self.horizon)]))
        self.recent = self.settled[:0]


def load_feature_states(
    features: Mapping[str, PointInTimeFeature],
    store: Store,
    manifest: Manifest | None,
    data_end: int,
    zone: str,
    lateness: int,
) -> dict[str, StreamFeatureState]:
    """Reads each feature's state at the time `data_end`, which is within the day of `manifest` or at its end."""
    states = {}
    for name, feature in features.items():
        if not (manifest and name in manifest.past and manifest.past[name].chain):
            raise RecmillError(
                f"The store no longer has the events of {name} up to the model's last day. Train and promote a newer "
                "model, or raise retention.days."
            )
        files, chain = ChainFiles(store.root / "past" / name), manifest.past[name].chain
        links = (link for part in range(feature.parts) for link in files.read_chain(chain, part))
        events = compact_events(feature, pa.concat_tables([empty_events(feature), *links]), manifest.day, zone)
        events = events.filter(events["time"].to_numpy() < data_end)
        states[name] = StreamFeatureState(feature, zone, lateness, events, len(events), MIN_INT64)
        states[name].compact(data_end)
    return states
