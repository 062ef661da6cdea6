"""Stored feature columns as the arrays that a model takes, in training and in scoring alike."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from features.columns.ragged import Ragged, lengths_to_offsets
from features.config.feature_set import FeatureSet
from features.operators.base import Feature
from features.operators.rowwise import reduce_rows
from features.runtime.errors import RecmillError
from features.store.manifest import TIME
from trainer.batch.timelines.spans import Spans

Map = np.ndarray | Callable[[np.ndarray], np.ndarray]
"""A ZCH table's owner of each row, or a function from keys to rows."""
Maps = Mapping[str, Map]
Stored: TypeAlias = pa.Table | Mapping[str, pa.Array]
"""Columns. For a model with timelines, also the `Spans` of each."""


@dataclass(frozen=True)
class Bags:
    """Row `i` holds `ids[offsets[i]:offsets[i + 1]]`. Its embedding is their sum, by `weights` if there are any."""

    ids: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None = None
    steps: np.ndarray | None = None
    """For a sequence that is read step by step, the step of each id. The newest is 0."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Bags":
        offsets = self.offsets[rows.start : rows.stop + 1]
        return self.chosen(slice(offsets[0], offsets[-1]), offsets - offsets[0])

    def chosen(self, places: slice | np.ndarray, offsets: np.ndarray) -> "Bags":
        """The ids at those places, in new bags."""
        weights, steps = self.weights, self.steps
        return Bags(
            self.ids[places],
            offsets,
            None if weights is None else weights[places],
            None if steps is None else steps[places],
        )

    def take(self, rows: np.ndarray) -> "Bags":
        starts, lengths = self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]
        offsets = lengths_to_offsets(lengths)
        return self.chosen(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths), offsets)

    def padded(self, rows: int) -> "Bags":
        """With empty bags after its own."""
        return self.chosen(slice(None), np.append(self.offsets, np.full(rows - len(self), self.offsets[-1])))

    @classmethod
    def end_to_end(cls, parts: Sequence["Bags"]) -> "Bags":
        """All or none of them have weights, and likewise steps."""
        firsts = lengths_to_offsets(np.array([len(part.ids) for part in parts]))
        offsets = [*(part.offsets[:-1] + first for part, first in zip(parts, firsts, strict=False)), firsts[-1:]]
        ids, weights, steps = zip(*((part.ids, part.weights, part.steps) for part in parts), strict=True)
        return cls(np.concatenate(ids), np.concatenate(offsets), joined(weights), joined(steps))


def joined(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    return np.concatenate(present) if (present := [part for part in parts if part is not None]) else None


def number_columns(features: FeatureSet) -> dict[str, int]:
    """How many each numeric feature has. One that is read step by step has each step's, and then the count of steps."""
    return {
        name: own.width * own.step_count + 1 if own.stepped else own.width
        for name, own in features.stored.items()
        if own.width
    }


def has_weights(feature: Feature) -> bool:
    """A mean is a weighted sum, which stays right however a bag's rows are spread over devices."""
    return feature.is_weighted or feature.mean_pooled


def columns_for(features: FeatureSet, looked_up: Collection[str]) -> list[str]:
    """The columns that `Examples.of` reads, given the maps of the tables in `looked_up`."""
    main = [f.column(name) if features.table_of(name) in looked_up else name for name, f in features.stored.items()]
    weights = [f"{name}__weight" for name, feature in features.stored.items() if feature.is_weighted]
    return main + weights + pointer_columns(features)


def pointer_columns(features: FeatureSet) -> list[str]:
    """Those from which rows' `Spans` follow."""
    return [column for own in features.timelines.values() for column in own.columns] + [TIME] * bool(features.timelines)


@dataclass(frozen=True)
class Examples:
    bags: dict[str, Bags]
    """Table rows, by feature, those of one table together. In scoring, a single bag stands for every row."""
    dense: np.ndarray
    """[rows, numbers]"""
    timelines: dict[str, Spans] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Stored, features: FeatureSet, maps: Maps, rows: int | None = None) -> "Examples":
        """Looks up the keys of the tables in `maps`. Any other ZCH table's stored rows must be current.

        `rows` is for columns that are not a table, some of which may have one row.
        """
        bags = {
            name: bags_of(table, name, features.features[name], maps.get(features.table_of(name)))
            for name in features.fields
        }
        widths = number_columns(features)
        numbers = {name: numbers_of(table[name], features.features[name]) for name in widths}
        timelines = {name: table[name] for name in features.timelines}
        return cls(bags, side_by_side(numbers, widths, len(table) if rows is None else rows), timelines)

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: slice) -> "Examples":
        bags = {name: own[rows] if len(own) == len(self) else own for name, own in self.bags.items()}
        return Examples(bags, self.dense[rows], {name: own[rows] for name, own in self.timelines.items()})

    def take(self, rows: np.ndarray) -> "Examples":
        bags = {name: own.take(rows) for name, own in self.bags.items()}
        return Examples(bags, self.dense[rows], {name: own[rows] for name, own in self.timelines.items()})

    def with_all_bags(self) -> "Examples":
        """A bag that stands for every row is repeated."""
        bags = {k: own if len(own) == len(self) else own.take(np.zeros(len(self), int)) for k, own in self.bags.items()}
        return Examples(bags, self.dense, self.timelines)

    def padded(self, rows: int) -> "Examples":
        """With empty rows after its own, and without its timelines."""
        bags = {name: own.padded(rows) for name, own in self.bags.items()}
        return Examples(bags, np.pad(self.dense, ((0, rows - len(self)), (0, 0))))


def side_by_side(numbers: Mapping[str, np.ndarray], widths: Mapping[str, int], rows: int) -> np.ndarray:
    """A feature's one row may stand for all."""
    dense, start = np.empty((rows, sum(widths.values())), np.float32), 0
    for name, width in widths.items():
        dense[:, start : (start := start + width)] = numbers[name]
    return dense


def input_of(table: Stored, name: str, features: FeatureSet, maps: Maps) -> Bags | np.ndarray:
    """One feature's part of `Examples`: its bags, or its numbers."""
    if (feature := features.features[name]).width:
        return numbers_of(table[name], feature)
    return bags_of(table, name, feature, maps.get(features.table_of(name)))


def bags_of(table: Stored, name: str, feature: Feature, owners: Map | None) -> Bags:
    cells = Ragged.leaves(column := table[name if owners is None else feature.column(name)])
    ids = rows_of(cells.values.to_numpy(), name, feature, owners)
    weights = Ragged.leaves(table[f"{name}__weight"]).values.to_numpy() if feature.is_weighted else None
    lengths, steps = cells.lengths, None
    if feature.stepped:  # then it is a step's ids that are pooled
        outer = Ragged.of(column)
        lengths = Ragged.leaves(outer.values).lengths
        steps = np.repeat(_ages(outer, feature).astype(np.int32), lengths)
    if feature.mean_pooled:
        weights = ((1 if weights is None else weights) / np.repeat(lengths, lengths)).astype(np.float32)
    return Bags(ids, cells.offsets, weights, steps)


def rows_of(ids: np.ndarray, name: str, feature: Feature, owners: Map | None) -> np.ndarray:
    """`ids` are keys if there is a map."""
    if feature.zch and owners is not None:
        ids = owners(ids) if callable(owners) else feature.zch.layout.lookup(owners, ids)
    if len(ids) and not 0 <= ids.min() <= ids.max() < (feature.table_rows or 0):
        raise outside_table(name)
    return ids


def _ages(steps: Ragged, feature: Feature) -> np.ndarray:
    if steps.lengths.max(initial=0) > feature.step_count:
        raise RecmillError(f"A {feature.type} feature holds more steps than its length. Run recmill fg with --rebuild.")
    return np.repeat(steps.lengths, steps.lengths) - 1 - steps.positions if feature.newest_last else steps.positions


def outside_table(name: str) -> RecmillError:
    """fbgemm would put row 0 in the place of such an id, with only a warning."""
    return RecmillError(f"Feature {name} holds ids outside its table. Run recmill fg with --rebuild.")


def numbers_of(column: pa.ChunkedArray, feature: Feature) -> np.ndarray:
    cells = Ragged.leaves(column)
    steps = cells.values.to_numpy().reshape(-1, feature.width)
    if not feature.is_sequence:
        return steps
    if feature.stepped:
        outer, length = Ragged.of(column), feature.step_count
        padded = np.zeros((len(outer), length, feature.width), np.float32)
        filled = Ragged.leaves(outer.values).lengths > 0
        padded[outer.parents[filled], _ages(outer, feature)[filled]] = steps
        return np.column_stack([padded.reshape(len(outer), length * feature.width), outer.lengths.astype(np.float32)])
    pooled = reduce_rows(steps, cells.lengths // feature.width, "mean" if feature.mean_pooled else "sum")
    return np.nan_to_num(pooled).astype(np.float32)
