"""Stored feature columns as the arrays that a model takes, in training and in scoring alike."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from features.errors import RecmillError
from features.feature_set import FeatureSet
from features.operators.base import Feature
from features.operators.rowwise import combined
from features.ragged import Ragged

Map = np.ndarray | Callable[[np.ndarray], np.ndarray]
"""A ZCH table's owner of each row, or a function from keys to rows."""
Maps = Mapping[str, Map]
Stored: TypeAlias = pa.Table | Mapping[str, pa.Array]


@dataclass(frozen=True)
class Bags:
    """Row `i` holds `ids[offsets[i]:offsets[i + 1]]`. Its embedding is their sum, by `weights` if there are any."""

    ids: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Bags":
        offsets = self.offsets[rows.start : rows.stop + 1]
        span = slice(offsets[0], offsets[-1])
        return Bags(self.ids[span], offsets - offsets[0], None if self.weights is None else self.weights[span])


def has_weights(feature: Feature) -> bool:
    """A mean is a weighted sum, which stays right however a bag's rows are spread over devices."""
    return feature.is_weighted or feature.mean_pooled


def columns_for(features: FeatureSet, looked_up: Collection[str]) -> list[str]:
    """The columns that `Examples.of` reads, given the maps of the tables in `looked_up`."""
    main = [f.column(name) if features.table_of(name) in looked_up else name for name, f in features.stored.items()]
    return main + [f"{name}__weight" for name, feature in features.stored.items() if feature.is_weighted]


@dataclass(frozen=True)
class Examples:
    bags: dict[str, Bags]
    """Table rows, by feature, those of one table together. In scoring, a single bag stands for every row."""
    dense: np.ndarray
    """[rows, numbers]"""

    @classmethod
    def of(cls, table: Stored, features: FeatureSet, maps: Maps, rows: int | None = None) -> "Examples":
        """Looks up the keys of the tables in `maps`. Any other ZCH table's stored rows must be current.

        `rows` is for columns that are not a table, some of which may have one row.
        """
        bags = {
            name: bags_of(table, name, features.features[name], maps.get(own))
            for own, names in features.tables.items()
            for name in names
        }
        widths = {name: width for name, feature in features.stored.items() if (width := feature.width)}
        dense, start = np.empty((len(table) if rows is None else rows, sum(widths.values())), np.float32), 0
        for name, width in widths.items():
            dense[:, start : (start := start + width)] = numbers_of(table[name], features.features[name])
        return cls(bags, dense)

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: slice) -> "Examples":
        bags = {name: own[rows] if len(own) == len(self) else own for name, own in self.bags.items()}
        return Examples(bags, self.dense[rows])


def input_of(table: Stored, name: str, features: FeatureSet, maps: Maps) -> Bags | np.ndarray:
    """One feature's part of `Examples`: its bags, or its numbers."""
    if (feature := features.features[name]).width:
        return numbers_of(table[name], feature)
    return bags_of(table, name, feature, maps.get(features.table_of(name)))


def bags_of(table: Stored, name: str, feature: Feature, owners: Map | None) -> Bags:
    cells = Ragged.leaves(table[name if owners is None else feature.column(name)])
    ids = cells.values.to_numpy()
    if feature.zch and owners is not None:
        ids = owners(ids) if callable(owners) else feature.zch.layout.lookup(owners, ids)
    if len(ids) and not 0 <= ids.min() <= ids.max() < (feature.table_rows or 0):
        raise outside_table(name)
    weights = Ragged.leaves(table[f"{name}__weight"]).values.to_numpy() if feature.is_weighted else None
    if feature.mean_pooled:
        weights = ((1 if weights is None else weights) / np.repeat(cells.lengths, cells.lengths)).astype(np.float32)
    return Bags(ids, cells.offsets, weights)


def outside_table(name: str) -> RecmillError:
    """fbgemm would put row 0 in the place of such an id, with only a warning."""
    return RecmillError(f"Feature {name} holds ids outside its table. Run recmill fg with --rebuild.")


def numbers_of(column: pa.ChunkedArray, feature: Feature) -> np.ndarray:
    cells = Ragged.leaves(column)
    steps = cells.values.to_numpy().reshape(-1, feature.width)
    if not feature.is_sequence:
        return steps
    pooled = combined(steps, cells.lengths // feature.width, "mean" if feature.mean_pooled else "sum")
    return np.nan_to_num(pooled).astype(np.float32)


def binary_labels(table: pa.Table, name: str) -> np.ndarray:
    labels = table[name].to_numpy()
    if (other := (labels != 0) & (labels != 1)).any():
        raise RecmillError(
            f"Label {name} must be 0 or 1 to be trained on, and holds {labels[other][0]:g}. "
            "Make it a condition, such as `rating >= 4`."
        )
    return labels
