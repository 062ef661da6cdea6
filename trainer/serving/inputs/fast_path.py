"""The server's quick way from a request's JSON values to a batch, without Arrow's cost for each call.

It gathers precomputed features, and computes simple ones on Python lists. Its results equal `RowFeaturizer`'s, to
which it leaves the other features, and any request that is unusual or at fault.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.column import NUMBER_PATTERN
from features.columns.days import day_to_number
from features.columns.ragged import lengths_to_offsets
from features.engine.list_features import (
    EncodedValues,
    NotPlainValues,
    PlainValues,
    cross_ids,
    hash_ids,
    id_texts,
    list_encoder,
)
from features.io.records import Absent, group_into_columns
from trainer.batch.bags import Bags
from trainer.batch.columns import KeyMaps, number_widths, read_feature, stack_numbers
from trainer.batch.feature_batch import FeatureBatch
from trainer.serving.inputs.featurizer import RowFeaturizer
from trainer.serving.inputs.precomputed import precompute_point_in_time, precompute_side_features

JsonColumns = Mapping[str, list[Any]]
_NULLS_UNKNOWN: list[Any] = []
"""Stands for a column whose null values only the featurizer can tell."""


@dataclass
class _RequestCache:
    """A request's columns, and what has been worked out from them. A list of one value stands for every row."""

    columns: dict[str, list[Any]]
    side_rows: dict[int, np.ndarray] = field(default_factory=dict)
    """For each side table's number, the row of it that each request row joins, or -1."""
    day_range: tuple[int, int] | None = None
    """The numbers of the rows' first and last day."""


FeatureStep = Callable[[_RequestCache], Bags | np.ndarray]
"""Computes one feature of a request, or raises `NotPlainValues` to leave it to the featurizer."""


class FastPath:
    """Precomputes what it can when it is made, so a new state needs a new one. It handles no timelines."""

    def __init__(self, inputs: RowFeaturizer, maps: KeyMaps) -> None:
        self.inputs, self.maps, self.features = inputs, maps, inputs.features
        sides, state = inputs.side_tables, inputs.point_in_time
        self._side_of_column = {column: number for number, side in enumerate(sides) for column in side.columns}
        self._side_features = {
            name: (number, feature)
            for number, side in enumerate(sides)
            for name, feature in precompute_side_features(inputs, side, maps).items()
        }
        self._state_features = {
            name: feature
            for name in self.features.point_in_time
            if name not in inputs.event_refreshed and (feature := precompute_point_in_time(inputs, name, maps))
        }
        self._has_later_events = {
            name for name, events in state.events.items() if (events["time"].to_numpy() >= state.last_day_span[1]).any()
        }
        self._precomputed_day = day_to_number(state.clock.day) + 1
        self._id_features, self._number_widths = self.features.sparse_features, number_widths(self.features)
        self._steps = lru_cache(256)(self._plan_steps)

    @property
    def caches_zch_rows(self) -> bool:
        """Whether it has looked ZCH keys up beforehand, and so is wrong once a delta changes a map."""
        return any(self.features.features[name].zch for name in (*self._side_features, *self._state_features))

    def featurize(self, fields: JsonColumns, rows: int, context: JsonColumns) -> FeatureBatch | None:
        """Returns the request's batch, or None if it needs the featurizer.

        Its errors may blame the wrong row, so on any error the caller should ask the featurizer too.
        """
        if any(Absent in set(map(type, values)) for values in fields.values()):
            return None
        request, id_rules = _RequestCache({**context, **fields}), self.inputs.record.id_columns
        if not all(id_rules[name].is_plain(values) for name, values in request.columns.items() if name in id_rules):
            return None
        for name in self.inputs.record.null_values.keys() & request.columns.keys():
            request.columns[name] = self._replace_nulls(name, request.columns[name])
        values, remaining = dict[str, Any](), []
        for name, step in self._steps(frozenset(request.columns)).items():
            try:
                values[name] = step(request)
            except NotPlainValues:
                remaining.append(name)
        if remaining:
            (_, columns), *other_groups = group_into_columns(fields, rows, ())
            if other_groups:
                return None
            _, context_columns = next(group_into_columns(context, 1, ()))
            computed = self.inputs.featurize(columns, rows, context_columns, tuple(remaining))
            values |= {name: read_feature(computed, name, self.features, self.maps) for name in remaining}
        bags = {name: values[name] for name in self._id_features}
        return FeatureBatch(bags, stack_numbers(values, self._number_widths, rows))

    def _plan_steps(self, present: frozenset[str]) -> dict[str, FeatureStep]:
        """Chooses how to compute each feature, for requests that have the `present` columns."""
        features, steps = self.features, dict[str, FeatureStep]()
        self.inputs.used_columns(present)  # raises if one is missing
        for name, feature in features.stored.items():
            references = features.point_in_time[name].by if name in features.point_in_time else feature.inputs
            reads_only_raw = not any(features.resolve(name, reference) for reference in references)
            if name in self._side_features and not features.scoring_inputs(names=[name]).keys() & present:
                steps[name] = partial(self._gather_side_feature, name)
            elif name in self._state_features and reads_only_raw and self.inputs.value_columns[name] not in present:
                steps[name] = partial(self._gather_state_feature, name)
            elif reads_only_raw and (encode := list_encoder(feature)):
                steps[name] = self._list_step(name, encode)
            else:
                steps[name] = _leave_to_featurizer
        return steps

    def _list_step(self, name: str, encode: Callable[[list[PlainValues]], EncodedValues]) -> FeatureStep:
        feature, key_map = self.features.features[name], self.maps.get(self.features.table_of(name))
        if feature.zch and isinstance(key_map, np.ndarray):
            key_map = partial(feature.zch.layout.lookup, key_map)
        columns, is_number, mean_pooled = feature.inputs, name in self._number_widths, feature.mean_pooled

        def step(request: _RequestCache) -> Bags | np.ndarray:
            values, lengths = encode([self._column(request, column) for column in columns])
            if is_number:
                return values[:, None]
            ids = key_map(values) if callable(key_map) else values
            if lengths is None:
                return Bags(ids, np.arange(len(ids) + 1))
            weights = (1 / lengths.repeat(lengths)).astype(np.float32) if mean_pooled else None
            return Bags(ids, lengths_to_offsets(lengths), weights)

        return step

    def _gather_side_feature(self, name: str, request: _RequestCache) -> Bags | np.ndarray:
        side_number, precomputed = self._side_features[name]
        return precomputed.take(self._side_rows(request, side_number))

    def _gather_state_feature(self, name: str, request: _RequestCache) -> Bags | np.ndarray:
        if not self._precomputed_holds(name, request):
            raise NotPlainValues
        precomputed = self._state_features[name]
        keys = cross_ids([id_texts(self._column(request, column)) for column in self.features.point_in_time[name].by])
        if keys == [None]:
            return precomputed.without_key.take(np.zeros(1, np.int64))
        if None in keys:
            raise NotPlainValues
        return precomputed.by_key.take(precomputed.keys.places(hash_ids(keys)))

    def _precomputed_holds(self, name: str, request: _RequestCache) -> bool:
        """Whether a point-in-time feature has its precomputed value at the times of all of the request's rows."""
        feature, state = self.features.point_in_time[name], self.inputs.point_in_time
        time_column = state.clock.column
        if time_column not in request.columns:
            return state.default_day != state.clock.day  # the precomputed values include that day's events
        if request.day_range is None:
            times = self._column(request, time_column)
            (_, column), *other_groups = group_into_columns({time_column: times}, len(times), ())
            if other_groups:
                return False
            _, days = state.times_and_days(pa.table(column), name)
            request.day_range = int(days.min()), int(days.max())
        first_day, last_day = request.day_range
        window_stands_still = last_day == self._precomputed_day and feature.refresh == "daily"
        if getattr(feature, "window", None) and not window_stands_still:
            return False
        return first_day >= self._precomputed_day and name not in self._has_later_events

    def _column(self, request: _RequestCache, name: str) -> list[Any]:
        """Returns a column of the request, joined from its side table if the request lacks it."""
        if name not in request.columns:
            number = self._side_of_column[name]
            rows = self._side_rows(request, number)
            values = self.inputs.side_tables[number].rows[name].take(pa.array(rows, mask=rows < 0)).to_pylist()
            request.columns[name] = self._replace_nulls(name, values)
        if request.columns[name] is _NULLS_UNKNOWN:
            raise NotPlainValues
        return request.columns[name]

    def _side_rows(self, request: _RequestCache, number: int) -> np.ndarray:
        if number not in request.side_rows:
            side = self.inputs.side_tables[number]
            key_parts = [id_texts(self._column(request, name)) for name in side.key]
            keys = cross_ids(key_parts) if len(key_parts) > 1 else key_parts[0]
            request.side_rows[number] = side.index.places(hash_ids(keys))
        return request.side_rows[number]

    def _replace_nulls(self, name: str, values: list[Any]) -> list[Any]:
        if not (spellings := self.inputs.record.null_values.get(name)):
            return values
        # Only Arrow can tell how it would spell a float.
        if float in set(map(type, values)) and any(re.match(NUMBER_PATTERN, text.lower()) for text in spellings):
            return _NULLS_UNKNOWN
        return [None if type(value) in (str, int) and str(value) in spellings else value for value in values]


def _leave_to_featurizer(request: _RequestCache) -> Bags:
    raise NotPlainValues
