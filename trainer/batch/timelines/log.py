"""A timeline's events in memory, in order of key and time, and the spans that rows point to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.hashing import NO_KEY
from features.columns.ragged import Ragged
from features.columns.values import Column, to_plain_array
from features.config.feature_set import FeatureSet
from features.engine.timelines import read_stored_events
from features.operators.point_in_time.timeline import Timeline, TimelineFeature
from features.runtime.compiled import compiled
from features.store.manifest import TIME, Manifest
from features.store.store import Store
from trainer.batch.examples import Bags, Examples, Maps, rows_of
from trainer.batch.timelines.spans import Spans


@dataclass(frozen=True, eq=False)
class EventLog:
    keys: np.ndarray
    times: np.ndarray
    events: Examples
    """A ZCH feature's bags hold keys, since a map is only good for a day."""

    @classmethod
    def of(
        cls, features: FeatureSet, keys: np.ndarray, times: np.ndarray, encoded: Mapping[str, pa.Array]
    ) -> "EventLog":
        bags, numbers = {}, [np.empty((len(times), 0), np.float32)]
        for name, column in encoded.items():
            feature, cells = features.features[name], Ragged.leaves(column)
            if feature.width:
                numbers.append(cells.values.to_numpy().reshape(-1, feature.width))
            else:
                means = (1 / cells.lengths.repeat(cells.lengths)).astype(np.float32) if feature.mean_pooled else None
                bags[name] = Bags(cells.values.to_numpy(), cells.offsets, means)
        return cls(np.array(keys), np.array(times), Examples(bags, np.hstack(numbers)))

    @classmethod
    def of_state(cls, features: FeatureSet, timeline: Timeline, events: pa.Table) -> "EventLog":
        """From `key`, `time` and the fields' values as Spark keeps them."""
        encoded = {}
        for name in timeline.fields:
            feature, column = features.features[name], Column(name, to_plain_array(events[name]))
            encoded[name] = feature.encode(feature.completed(feature.typed(column), column), column)
        return cls.of(features, events["key"].to_numpy(), events["time"].to_numpy(), encoded)

    @classmethod
    def merged(cls, parts: Sequence["EventLog"]) -> "EventLog":
        """Events of one key and time stay in the order given."""
        keys, times = (np.concatenate([getattr(own, name) for own in parts]) for name in ("keys", "times"))
        bags = {name: Bags.end_to_end([own.events.bags[name] for own in parts]) for name in parts[0].events.bags}
        whole = cls(keys, times, Examples(bags, np.vstack([own.events.dense for own in parts])))
        return whole.take(np.lexsort((times, keys)))

    def take(self, places: np.ndarray) -> "EventLog":
        return EventLog(self.keys[places], self.times[places], self.events.take(places))

    def spans(self, keys: np.ndarray, until: np.ndarray, ties: np.ndarray, now: np.ndarray, length: int) -> Spans:
        starts, stops = _runs(self.keys, self.times, np.array(keys), np.array(until), np.array(ties))
        return Spans(self, np.maximum(starts, stops - length), stops, now)


def looked_up(events: Examples, features: FeatureSet, maps: Maps) -> Examples:
    """With table rows in the place of keys."""
    bags = {
        name: replace(own, ids=rows_of(own.ids, name, features.features[name], maps.get(features.table_of(name))))
        for name, own in events.bags.items()
    }
    return Examples(bags, events.dense)


def clock_of(features: FeatureSet, timeline: Timeline) -> TimelineFeature:
    clock = features.features[timeline.clock]
    assert isinstance(clock, TimelineFeature)
    return clock


class StoredLogs:
    """The events that the rows of some days see."""

    def __init__(
        self, store: Store, manifests: Mapping[date, Manifest], features: FeatureSet, days: Iterable[date]
    ) -> None:
        self.features, self.days, self.logs = features, {*days}, dict[str, EventLog]()
        filled = sorted(day for day in self.days if manifests[day].rows)
        for name, timeline in features.timelines.items() if filled else ():
            clock, parts = clock_of(features, timeline), list[EventLog]()
            for cut, events in read_stored_events(store.root, manifests, filled, timeline, clock.parts, clock.timezone):
                if cut is not None:
                    parts = [
                        own.take(np.flatnonzero(own.times < cut)) if (own.times >= cut).any() else own for own in parts
                    ]
                parts.append(EventLog.of_state(features, timeline, events))
            self.logs[name] = EventLog.merged(parts)

    def spans(self, rows: pa.Table) -> dict[str, Spans]:
        found = {}
        for name, timeline in self.features.timelines.items():
            keys, until, ties = (rows[column].fill_null(NO_KEY).to_numpy() for column in timeline.columns)
            now, length = rows[TIME].cast(pa.int64()).to_numpy(), clock_of(self.features, timeline).length
            found[name] = self.logs[name].spans(keys, until, ties, now, length)
        return found

    def beside(self, rows: pa.Table) -> dict[str, Any]:
        """A partition's columns and its rows' spans, as `Examples.of` takes them."""
        return {name: rows[name] for name in rows.column_names} | self.spans(rows)


@compiled
def _runs(
    keys: np.ndarray, times: np.ndarray, key: np.ndarray, until: np.ndarray, ties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    starts, stops = np.searchsorted(keys, key), np.searchsorted(keys, key, "right")
    for row in range(len(key)):
        own = times[starts[row] : stops[row]]
        before, tied = np.searchsorted(own, until[row]), np.searchsorted(own, until[row], "right")
        stops[row] = starts[row] + min(before + max(ties[row], 0), tied)
    return starts, stops
