"""The server's quick way from a request's JSON values to a batch, without Arrow's cost for each call.

It gathers precomputed features, and computes simple features on Python lists, with the same results as `RowFeaturizer`.
The other features, and any unusual or invalid request, are left to the `RowFeaturizer`.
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
"""A sentinel that replaces a column if only the featurizer can decide which of its values mean null."""


@dataclass
class _RequestCache:
    """A request's columns, and results computed from them. A list of one value applies to every row."""

    columns: dict[str, list[Any]]
    side_rows: dict[int, np.ndarray] = field(default_factory=dict)
    """By the index of a side table: the table's row that each request row joins, or -1."""
    day_range: tuple[int, int] | None = None
    """The earliest and the latest day of the rows, as day numbers."""


FeatureStep = Callable[[_RequestCache], Bags | np.ndarray]
"""Computes one feature of a request, or raises `NotPlainValues` to leave it to the featurizer."""


class FastPath:
    """Featurizes requests without timelines. It precomputes features when it is made, so remake it after a refresh."""

    def __init__(self, inputs: RowFeaturizer, maps: KeyMaps) -> None:
        self.inputs, self.maps, self.features = inputs, maps, inputs.features
        side_tables, state = inputs.side_tables, inputs.point_in_time
        self._side_index_by_column = {
            column: side_index for side_index, side_table in enumerate(side_tables) for column in side_table.columns
        }
        self._side_features = {
            name: (side_index, feature)
            for side_index, side_table in enumerate(side_tables)
            for name, feature in precompute_side_features(inputs, side_table, maps).items()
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
        self._id_features = self.features.sparse_features
        self._number_widths = number_widths(self.features)
        self._steps = lru_cache(256)(self._plan_steps)

    @property
    def caches_zch_rows(self) -> bool:
        """Whether precomputed features hold ZCH table rows, which go stale once a delta changes a map."""
        return any(self.features.features[name].zch for name in (*self._side_features, *self._state_features))

    def featurize(self, fields: JsonColumns, row_count: int, context: JsonColumns) -> FeatureBatch | None:
        """Returns the request's batch, or None if the request needs the `RowFeaturizer`.

        An error from this method may name the wrong row. So on any error, the caller should retry with the featurizer.
        """
        if any(Absent in set(map(type, values)) for values in fields.values()):
            return None
        request = _RequestCache({**context, **fields})
        id_rules = self.inputs.record.id_columns
        if not all(id_rules[name].is_plain(values) for name, values in request.columns.items() if name in id_rules):
            return None
        for name in self.inputs.record.null_values.keys() & request.columns.keys():
            request.columns[name] = self._replace_nulls(name, request.columns[name])
        values = dict[str, Any]()
        remaining = []
        for name, step in self._steps(frozenset(request.columns)).items():
            try:
                values[name] = step(request)
            except NotPlainValues:
                remaining.append(name)
        if remaining:
            (_, columns), *other_groups = group_into_columns(fields, row_count, ())
            if other_groups:
                return None
            _, context_columns = next(group_into_columns(context, 1, ()))
            computed = self.inputs.featurize(columns, row_count, context_columns, tuple(remaining))
            values |= {name: read_feature(computed, name, self.features, self.maps) for name in remaining}
        bags = {name: values[name] for name in self._id_features}
        return FeatureBatch(bags, stack_numbers(values, self._number_widths, row_count))

    def _plan_steps(self, present: frozenset[str]) -> dict[str, FeatureStep]:
        """Chooses how to compute each feature, for requests that have the `present` columns."""
        features = self.features
        steps = dict[str, FeatureStep]()
        self.inputs.used_columns(present)  # raises if one is missing
        for name, feature in features.stored.items():
            references = features.point_in_time[name].by if name in features.point_in_time else feature.inputs
            reads_only_raw = not any(features.resolve(name, reference) for reference in references)
            if name in self._side_features and not features.scoring_inputs(names=[name]).keys() & present:
                steps[name] = partial(self._gather_side_feature, name)
            elif name in self._state_features and reads_only_raw and self.inputs.value_columns[name] not in present:
                steps[name] = partial(self._gather_state_feature, name)
            elif reads_only_raw and (encode := list_encoder(feature)):
                steps[name] = self._make_list_step(name, encode)
            else:
                steps[name] = _leave_to_featurizer
        return steps

    def _make_list_step(self, name: str, encode: Callable[[list[PlainValues]], EncodedValues]) -> FeatureStep:
        feature = self.features.features[name]
        key_map = self.maps.get(self.features.table_of(name))
        if feature.zch and isinstance(key_map, np.ndarray):
            key_map = partial(feature.zch.layout.lookup, key_map)
        columns = feature.inputs
        is_dense = name in self._number_widths
        mean_pooled = feature.mean_pooled

        def step(request: _RequestCache) -> Bags | np.ndarray:
            values, lengths = encode([self._column(request, column) for column in columns])
            if is_dense:
                return values[:, None]
            ids = key_map(values) if callable(key_map) else values
            if lengths is None:
                return Bags(ids, np.arange(len(ids) + 1))
            weights = (1 / lengths.repeat(lengths)).astype(np.float32) if mean_pooled else None
            return Bags(ids, lengths_to_offsets(lengths), weights)

        return step

    def _gather_side_feature(self, name: str, request: _RequestCache) -> Bags | np.ndarray:
        side_index, precomputed = self._side_features[name]
        return precomputed.take(self._side_rows(request, side_index))

    def _gather_state_feature(self, name: str, request: _RequestCache) -> Bags | np.ndarray:
        if not self._is_precomputed_valid(name, request):
            raise NotPlainValues
        precomputed = self._state_features[name]
        keys = cross_ids([id_texts(self._column(request, column)) for column in self.features.point_in_time[name].by])
        if keys == [None]:  # all rows share one key, and it is null
            return precomputed.without_key.take(np.zeros(1, np.int64))
        if None in keys:
            raise NotPlainValues
        return precomputed.by_key.take(precomputed.keys.positions_of(hash_ids(keys)))

    def _is_precomputed_valid(self, name: str, request: _RequestCache) -> bool:
        """Whether a point-in-time feature has its precomputed value at the times of all of the request's rows."""
        feature = self.features.point_in_time[name]
        state = self.inputs.point_in_time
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
        has_same_window = last_day == self._precomputed_day and feature.refresh == "daily"
        if getattr(feature, "window", None) and not has_same_window:
            return False
        return first_day >= self._precomputed_day and name not in self._has_later_events

    def _column(self, request: _RequestCache, name: str) -> list[Any]:
        """Returns a column of the request, joined from its side table if the request lacks it."""
        if name not in request.columns:
            side_index = self._side_index_by_column[name]
            row_indices = self._side_rows(request, side_index)
            side_column = self.inputs.side_tables[side_index].rows[name]
            values = side_column.take(pa.array(row_indices, mask=row_indices < 0)).to_pylist()
            request.columns[name] = self._replace_nulls(name, values)
        if request.columns[name] is _NULLS_UNKNOWN:
            raise NotPlainValues
        return request.columns[name]

    def _side_rows(self, request: _RequestCache, side_index: int) -> np.ndarray:
        if side_index not in request.side_rows:
            side_table = self.inputs.side_tables[side_index]
            key_parts = [id_texts(self._column(request, name)) for name in side_table.key]
            keys = cross_ids(key_parts) if len(key_parts) > 1 else key_parts[0]
            request.side_rows[side_index] = side_table.index.positions_of(hash_ids(keys))
        return request.side_rows[side_index]

    def _replace_nulls(self, name: str, values: list[Any]) -> list[Any]:
        if not (spellings := self.inputs.record.null_values.get(name)):
            return values
        # Only Arrow can tell how it would spell a float.
        if float in set(map(type, values)) and any(re.match(NUMBER_PATTERN, text.lower()) for text in spellings):
            return _NULLS_UNKNOWN
        return [None if type(value) in (str, int) and str(value) in spellings else value for value in values]


def _leave_to_featurizer(request: _RequestCache) -> Bags:
    raise NotPlainValues
