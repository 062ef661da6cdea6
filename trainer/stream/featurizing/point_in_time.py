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
    eligible_events,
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


def should_merge(recent: pa.Table, merged: pa.Table) -> bool:
    """Returns whether there are enough recent events to be worth merging into the large table."""
    return len(recent) > max(MIN_EVENTS_TO_COMPACT, len(merged) // 16)


class StreamFeatureState:
    """The past events of one point-in-time feature, in a large sorted table `merged` and a small one, `recent`.

    Events before the time `watermark` are compacted, so that a popular key is cheap to look up. The watermark follows
    the newest events at a distance of `lateness`. `watermark` and `lateness` are in microseconds.
    """

    def __init__(
        self, feature: PointInTimeFeature, zone: str, lateness: int, events: pa.Table, merged_count: int, watermark: int
    ) -> None:
        self.feature, self.zone, self.lateness, self.watermark = feature, zone, lateness, watermark
        self.merged, self.recent = events[:merged_count], events[merged_count:]

    @property
    def events(self) -> pa.Table:
        """The merged events and then the recent ones, as a checkpoint stores them."""
        return pa.concat_tables([self.merged, self.recent])

    def compute_and_append(self, rows: pa.Table, day: date) -> tuple[pa.Array, int]:
        """Computes the feature for rows of one day, and then adds them to the events.

        Returns each row's value, and how many rows got none because they are from before the watermark.
        """
        keys, times = rows["key"].to_numpy(), rows["time"].to_numpy()
        keyed_indices = np.flatnonzero(keys != NO_KEY)
        earlier = pa.concat_tables(
            events_for_keys(events, keys[keyed_indices]) for events in (self.merged, self.recent)
        )
        if self.feature.refresh == "daily":
            earlier = earlier.filter(earlier["time"].to_numpy() < day_span(day, self.zone)[0])
        keyed_rows = rows.take(keyed_indices)
        on_time_among_keyed = np.flatnonzero(times[keyed_indices] >= self.watermark)
        values = pa.concat_arrays(list(values_for_day(self.feature, earlier, keyed_rows, day, self.zone)))
        self.recent = sort_events(pa.concat_tables([self.recent, eligible_events(keyed_rows)]))
        if should_merge(self.recent, self.merged):
            # One event with a wrong clock cannot move the median.
            self.compact(int(np.median(self.recent["time"].to_numpy())) - self.lateness)
        on_time_values = values.take(on_time_among_keyed)
        late_count = len(keyed_indices) - len(on_time_among_keyed)
        return scatter_values([on_time_values], keyed_indices[on_time_among_keyed], len(rows)), late_count

    def compact(self, watermark: int) -> None:
        """Merges all events, and compacts those before `watermark`. Rows at or after it keep their values."""
        self.watermark = max(self.watermark, watermark)
        events = sort_events(self.events)
        times = events["time"].to_numpy()
        watermark_day = day_from_number(day_numbers(pa.array([self.watermark]), self.zone)[0].as_py())
        midnight = day_span(watermark_day, self.zone)[0]
        # A window of whole days is longer when the clocks go back, which some zones do by two hours.
        earliest_lookup = midnight - 2 * HOUR if self.feature.refresh == "daily" else self.watermark
        # The events of the watermark's day are compacted apart from earlier ones, as daily values must not see them.
        masks = times < midnight, (times >= midnight) & (times < self.watermark)
        compacted = [
            self.feature.compact(events.filter(mask), earliest_lookup, self.zone) for mask in masks if mask.any()
        ]
        self.merged = sort_events(pa.concat_tables([*compacted, events.filter(times >= self.watermark)]))
        self.recent = self.merged[:0]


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
        files = ChainFiles(store.root / "past" / name)
        state_files = manifest.past[name].chain
        tables = (table for key_shard in range(feature.parts) for table in files.read_chain(state_files, key_shard))
        events = compact_events(feature, pa.concat_tables([empty_events(feature), *tables]), manifest.day, zone)
        events = events.filter(events["time"].to_numpy() < data_end)
        states[name] = StreamFeatureState(feature, zone, lateness, events, len(events), watermark=MIN_INT64)
        states[name].compact(data_end)
    return states
