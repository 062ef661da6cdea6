"""Precomputes, for all keys at once, the features that depend only on a side table's key or a point-in-time key."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pyarrow as pa

from features.columns.days import day_span
from features.columns.hashing import NO_KEY, KeyIndex
from features.columns.ragged import as_array
from features.columns.side_table import SideTable
from features.engine.feature_engine import FeatureEngine
from features.engine.point_in_time import scatter_values, values_as_of
from features.runtime.compiled import compiled
from features.runtime.errors import RecmillError
from trainer.batch.bags import Bags
from trainer.batch.columns import KeyMaps, read_feature
from trainer.serving.inputs.featurizer import RowFeaturizer

MAX_PRECOMPUTED_ROWS = 5_000_000
"""A side table or a feature's state with more rows is not precomputed: it would cost too much memory and load time."""


@dataclass(frozen=True)
class PrecomputedFeature:
    """A feature's bag or numbers for each key. One more entry at the end holds the value for an unknown key."""

    values: Bags | np.ndarray

    def take(self, positions: np.ndarray) -> Bags | np.ndarray:
        """Returns the values of the keys at `positions`, where -1 is an unknown key."""
        if isinstance(self.values, Bags):
            return self.values.regroup(*_gather_bags(self.values.offsets, positions))
        return self.values[positions]


@dataclass(frozen=True)
class PrecomputedPointInTime:
    """A point-in-time feature's values, as of the end of the state's last day."""

    keys: KeyIndex
    by_key: PrecomputedFeature
    without_key: PrecomputedFeature
    """The one value for rows whose key is null."""


def precompute_side_features(
    inputs: RowFeaturizer, side_table: SideTable, maps: KeyMaps
) -> dict[str, PrecomputedFeature]:
    """Returns the features that read nothing but this side table's columns, for each of its rows."""
    if len(side_table.rows) > MAX_PRECOMPUTED_ROWS:
        return {}
    features = inputs.features
    precomputed = {}
    for name, feature in features.stored.items():
        read_columns = features.scoring_inputs(names=[name]).keys()
        grouped = feature.sequence and feature.sequence.group
        if (
            read_columns <= set(side_table.columns)
            and not grouped
            and not features.with_dependencies([name]) & features.point_in_time.keys()
        ):
            columns = {column: _with_null_appended(as_array(side_table.rows[column])) for column in read_columns}
            with suppress(RecmillError):  # a bad value is reported later, if a request's row joins it
                computed = inputs.featurize(columns, len(side_table.rows) + 1, {}, (name,))
                precomputed[name] = PrecomputedFeature(read_feature(computed, name, features, maps))
    return precomputed


def precompute_point_in_time(inputs: RowFeaturizer, name: str, maps: KeyMaps) -> PrecomputedPointInTime | None:
    """Computes a point-in-time feature for every key of the state.

    Returns None if the feature is a stub, if its state is too large, or if a value is invalid.
    """
    feature = inputs.features.point_in_time[name]
    events = inputs.point_in_time.events[name]
    clock = inputs.point_in_time.clock
    if feature.stub_type or len(events) > MAX_PRECOMPUTED_ROWS:
        return None
    day = clock.day + timedelta(1)
    keys = np.append(np.unique(events["key"].to_numpy()), NO_KEY)
    values = values_as_of(feature, events, keys, np.full(len(keys), day_span(day, clock.zone)[0]), day, clock.zone)

    def encode(raw_values: pa.Array) -> PrecomputedFeature:
        engine = FeatureEngine(inputs.features, pa.table({name: raw_values}), lambda *_: raw_values)
        return PrecomputedFeature(read_feature(engine.columns([name]), name, inputs.features, maps))

    try:
        without_key = scatter_values([values[:0]], keys[:0], 1)
        return PrecomputedPointInTime(KeyIndex(keys[:-1]), encode(values), encode(without_key))
    except RecmillError:
        return None


def _with_null_appended(array: pa.Array) -> pa.Array:
    return pa.concat_arrays([array, pa.nulls(1, array.type)])


@compiled
def _gather_bags(offsets: np.ndarray, bag_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the chosen bags' ids, and the chosen bags' offsets into those positions."""
    bag_indices = bag_indices % (len(offsets) - 1)  # -1 is the last bag
    new_offsets = np.zeros(len(bag_indices) + 1, np.int64)
    new_offsets[1:] = np.cumsum(offsets[bag_indices + 1] - offsets[bag_indices])
    positions = np.empty(new_offsets[-1], np.int64)
    for row, bag in enumerate(bag_indices):
        for step in range(new_offsets[row + 1] - new_offsets[row]):
            positions[new_offsets[row] + step] = offsets[bag] + step
    return positions, new_offsets
