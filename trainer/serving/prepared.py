"""Features that a side table's key or a point-in-time key alone decides, worked out for every key beforehand."""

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
from trainer.serving.inputs import Inputs

MOST_ROWS = 5_000_000
"""Of a side table or of a feature's events. Past this, the memory and the time to load are not worth it."""


@dataclass(frozen=True)
class Prepared:
    """A value for each key, and last the one for a key that has nothing."""

    values: Bags | np.ndarray

    def at(self, places: np.ndarray) -> Bags | np.ndarray:
        """-1 stands for the last."""
        if not isinstance(bags := self.values, Bags):
            return bags[places]
        return bags.regroup(*_gathered(bags.offsets, places))


def of_side(inputs: Inputs, side: SideTable, maps: KeyMaps) -> dict[str, Prepared]:
    features, found = inputs.features, {}
    for name, feature in features.stored.items() if len(side.rows) <= MOST_ROWS else ():
        read = features.scoring_inputs(names=[name]).keys()
        grouped = feature.sequence and feature.sequence.group
        if (
            read <= set(side.columns)
            and not grouped
            and not features.with_dependencies([name]) & features.point_in_time.keys()
        ):
            columns = {
                each: pa.concat_arrays([own := as_array(side.rows[each]), pa.nulls(1, own.type)]) for each in read
            }
            with suppress(RecmillError):  # a bad value is refused when a row meets it
                stored = inputs.stored(columns, len(side.rows) + 1, {}, (name,))
                found[name] = Prepared(read_feature(stored, name, features, maps))
    return found


def of_past(inputs: Inputs, name: str, maps: KeyMaps) -> tuple[KeyIndex, Prepared, Prepared] | None:
    """As of the start of the day after the state's. The last of the three is for a row that has no key."""
    feature, events, clock = inputs.features.point_in_time[name], inputs.past.events[name], inputs.past.clock
    if feature.stub_type or len(events) > MOST_ROWS:
        return None
    day, keys = clock.day + timedelta(1), np.append(np.unique(events["key"].to_numpy()), NO_KEY)
    values = values_as_of(feature, events, keys, np.full(len(keys), day_span(day, clock.zone)[0]), day, clock.zone)

    def finished(own: pa.Array) -> Prepared:
        evaluation = FeatureEngine(inputs.features, pa.table({name: own}), lambda *_: own)
        return Prepared(read_feature(evaluation.columns([name]), name, inputs.features, maps))

    with suppress(RecmillError):
        return KeyIndex(keys[:-1]), finished(values), finished(scatter_values([values[:0]], keys[:0], 1))
    return None


@compiled
def _gathered(offsets: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places = places % (len(offsets) - 1)
    bounds = np.zeros(len(places) + 1, np.int64)
    bounds[1:] = np.cumsum(offsets[places + 1] - offsets[places])
    chosen = np.empty(bounds[-1], np.int64)
    for row, place in enumerate(places):
        for step in range(bounds[row + 1] - bounds[row]):
            chosen[bounds[row] + step] = offsets[place] + step
    return chosen, bounds
