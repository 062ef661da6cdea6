"""The server's short way from a request to examples: prepared features are gathered, and plain ones computed directly.

It gives what `Inputs` gives. It leaves the other features to `Inputs`, and any request that is odd or at fault.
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
from features.columns.hashing import KeyIndex
from features.columns.ragged import lengths_to_offsets
from features.columns.side_table import SideTable
from features.engine import list_features
from features.io.records import Absent, group_into_columns
from trainer.batch.bags import Bags
from trainer.batch.columns import KeyMaps, number_widths, read_feature, stack_numbers
from trainer.batch.feature_batch import FeatureBatch
from trainer.serving.inputs import Inputs
from trainer.serving.prepared import Prepared, of_past, of_side

Fields = Mapping[str, list[Any]]
_DOUBTFUL: list[Any] = []
"""Stands for a column of which only the general way can tell the null values."""


@dataclass
class _Request:
    """A list of one value stands for every row."""

    values: dict[str, list[Any]]
    places: dict[int, np.ndarray] = field(default_factory=dict)
    """In each side table, by its number."""
    day_range: tuple[int, int] | None = None
    """The numbers of its rows' first and last day."""


Step = Callable[[_Request], Bags | np.ndarray]


class Shortcut:
    def __init__(self, inputs: Inputs, maps: KeyMaps) -> None:
        self.inputs, self.maps, self.features = inputs, maps, inputs.features
        self._sides = {column: number for number, side in enumerate(inputs.sides) for column in side.columns}
        self._prepared = {
            name: (number, own)
            for number, side in enumerate(inputs.sides)
            for name, own in of_side(inputs, side, maps).items()
        }
        looked_up = [name for name in self.features.point_in_time if name not in inputs.per_event]
        self._past = {name: own for name in looked_up if (own := of_past(inputs, name, maps))}
        clock, ends = inputs.past.clock, inputs.past.last_day_span[1]
        self._ahead = {name for name, own in inputs.past.events.items() if (own["time"].to_numpy() >= ends).any()}
        self._first_day, self._steps = day_to_number(clock.day) + 1, lru_cache(256)(self._plan)
        self._fields = self.features.sparse_features
        self._numbers = number_widths(self.features)

    @property
    def holds_rows(self) -> bool:
        """Whether it has looked keys up beforehand, and so is wrong once a map changes."""
        return any(self.features.features[name].zch for name in (*self._prepared, *self._past))

    def examples(self, fields: Fields, rows: int, context: Fields) -> FeatureBatch | None:
        """None if the request needs the general way. An error is for the general way to find again, and to place."""
        if any(Absent in set(map(type, values)) for values in fields.values()):
            return None
        request, found, left = _Request({**context, **fields}), dict[str, Any](), []
        ids = self.inputs.record.id_columns
        if not all(ids[name].is_plain(values) for name, values in request.values.items() if name in ids):
            return None
        for name in self.inputs.record.null_values.keys() & request.values.keys():
            request.values[name] = self._without_nulls(name, request.values[name])
        for name, step in self._steps(frozenset(request.values)).items():
            try:
                found[name] = step(request)
            except list_features.NotPlainValues:
                left.append(name)
        if left:
            (_, columns), *others = group_into_columns(fields, rows, ())
            if others:
                return None
            stored = self.inputs.stored(columns, rows, next(group_into_columns(context, 1, ()))[1], tuple(left))
            found |= {name: read_feature(stored, name, self.features, self.maps) for name in left}
        return FeatureBatch({name: found[name] for name in self._fields}, stack_numbers(found, self._numbers, rows))

    def _plan(self, present: frozenset[str]) -> dict[str, Step]:
        features, steps = self.features, dict[str, Step]()
        self.inputs.require(present)
        for name, feature in features.stored.items():
            references = features.point_in_time[name].by if name in features.point_in_time else feature.inputs
            unfed = not any(features.resolve(name, each) for each in references)
            if name in self._prepared and not features.scoring_inputs(names=[name]).keys() & present:
                steps[name] = partial(self._of_side, *self._prepared[name])
            elif name in self._past and unfed and self.inputs.past_columns[name] not in present:
                steps[name] = partial(self._of_past, name, *self._past[name])
            elif unfed and (form := list_features.list_encoder(feature)):
                steps[name] = self._plain_step(name, form)
            else:
                steps[name] = _not_plain
        return steps

    def _plain_step(
        self, name: str, form: Callable[[list[list_features.PlainValues]], list_features.EncodedValues]
    ) -> Step:
        feature, owners = self.features.features[name], self.maps.get(self.features.table_of(name))
        look_up = (
            partial(feature.zch.layout.lookup, owners) if feature.zch and isinstance(owners, np.ndarray) else owners
        )
        columns, is_number, mean = feature.inputs, name in self._numbers, feature.mean_pooled

        def step(request: _Request) -> Bags | np.ndarray:
            values, lengths = form([self._column(request, column) for column in columns])
            if is_number:
                return values[:, None]
            ids = look_up(values) if callable(look_up) else values
            if lengths is None:
                return Bags(ids, np.arange(len(ids) + 1))
            return Bags(
                ids, lengths_to_offsets(lengths), (1 / lengths.repeat(lengths)).astype(np.float32) if mean else None
            )

        return step

    def _of_side(self, number: int, prepared: Prepared, request: _Request) -> Bags | np.ndarray:
        return prepared.at(self._places(request, number))

    def _of_past(
        self, name: str, index: KeyIndex, prepared: Prepared, keyless: Prepared, request: _Request
    ) -> Bags | np.ndarray:
        feature, past = self.features.point_in_time[name], self.inputs.past
        if (time := past.clock.column) in request.values:
            if request.day_range is None:
                times = self._column(request, time)
                (_, column), *others = group_into_columns({time: times}, len(times), ())
                if others:
                    raise list_features.NotPlainValues
                days = past.times(pa.table(column), name)[1]
                request.day_range = int(days.min()), int(days.max())
            earliest, latest = request.day_range
            moves = getattr(feature, "window", None) and not (latest == self._first_day and feature.refresh == "daily")
            if earliest < self._first_day or moves or name in self._ahead:
                raise list_features.NotPlainValues
        elif past.default_day == past.clock.day:  # what is prepared has that day's events
            raise list_features.NotPlainValues
        texts = list_features.cross_ids([list_features.id_texts(self._column(request, each)) for each in feature.by])
        if texts == [None]:
            return keyless.at(np.zeros(1, np.int64))
        if None in texts:
            raise list_features.NotPlainValues
        return prepared.at(index.places(list_features.hash_ids(texts)))

    def _column(self, request: _Request, name: str) -> list[Any]:
        if name not in request.values:
            places, side = self._places(request, self._sides[name]), self.inputs.sides[self._sides[name]]
            values = side.rows[name].take(pa.array(places, mask=places < 0)).to_pylist()
            request.values[name] = self._without_nulls(name, values)
        if request.values[name] is _DOUBTFUL:
            raise list_features.NotPlainValues
        return request.values[name]

    def _places(self, request: _Request, number: int) -> np.ndarray:
        if number not in request.places:
            side: SideTable = self.inputs.sides[number]
            texts = [list_features.id_texts(self._column(request, name)) for name in side.key]
            request.places[number] = side.index.places(
                list_features.hash_ids(list_features.cross_ids(texts) if texts[1:] else texts[0])
            )
        return request.places[number]

    def _without_nulls(self, name: str, values: list[Any]) -> list[Any]:
        if not (spellings := self.inputs.record.null_values.get(name)):
            return values
        # Only Arrow can tell how it would spell a float.
        if float in set(map(type, values)) and any(re.match(NUMBER_PATTERN, each.lower()) for each in spellings):
            return _DOUBTFUL
        return [None if type(value) in (str, int) and str(value) in spellings else value for value in values]


def _not_plain(request: _Request) -> Bags:
    raise list_features.NotPlainValues
