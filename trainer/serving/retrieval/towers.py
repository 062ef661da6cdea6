"""Splits a retrieval model's inputs into the user's side and the item's, and computes each side's vectors.

Users and items have no feature in common. So one row of inputs can hold any user beside any item, and the tables and
the model's input encoder work on it as on a ranker's row.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from features.config.feature_set import FeatureSet
from trainer.batch.bags import Bags
from trainer.batch.columns import FeatureColumns, KeyMaps, read_bags, read_numbers, stack_numbers
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.config.sections.model import ModelSpec
from trainer.config.sequences import resolve_features
from trainer.config.towers import TOWERS
from trainer.models.base import DenseModel
from trainer.models.retrieval.base import RetrievalModel
from trainer.serving.stored.export import Export

TowerName = Literal["user", "item"]


class TowerInputs:
    """Builds and runs the towers' inputs.

    A *side* is a batch for one tower. It has only that tower's bags, and zeros for the other features' numbers.
    """

    def __init__(self, model: RetrievalModel, spec: ModelSpec, features: FeatureSet) -> None:
        self.model, self.features, self.layout = model, features, model.front.layout
        self.names = {tower: resolve_features(spec.groups[tower], spec, features) for tower in TOWERS}
        """The features of each tower."""
        self.fields = {
            tower: [name for name in self.layout.slot_counts if name in self.names[tower]] for tower in TOWERS
        }
        """The id features of each tower."""
        feature_of_number = [name for name, width in self.layout.number_widths.items() for _ in range(width)]
        self._number_masks = {
            tower: np.array([name in self.names[tower] for name in feature_of_number], bool) for tower in TOWERS
        }

    @classmethod
    def of_export(cls, model: DenseModel, export: Export) -> Self:
        """Makes the inputs for `model`, which is the dense module of the retrieval model in `export`."""
        assert isinstance(model, RetrievalModel)
        return cls(model, export.model, export.features)

    def read_side(self, tower: TowerName, columns: FeatureColumns, maps: KeyMaps, row_count: int) -> FeatureBatch:
        """Returns one tower's side, from feature columns as the store's partitions hold them."""
        features, widths = self.features, self.layout.number_widths
        bags = {
            name: read_bags(columns, name, features.features[name], maps.get(features.table_of(name)))
            for name in self.fields[tower]
        }
        numbers = {
            name: read_numbers(columns[name], features.features[name]) if name in self.names[tower] else np.zeros(1)
            for name in widths
        }
        timelines = {name: columns[name] for name in features.timelines if tower == "user"}
        return FeatureBatch(bags, stack_numbers(numbers, widths, row_count), timelines)

    def side_of(self, tower: TowerName, batch: FeatureBatch) -> FeatureBatch:
        """Returns one tower's side of a batch that has all features."""
        numbers = np.where(self._number_masks[tower], batch.numbers, np.float32(0))
        return FeatureBatch({name: batch.bags[name] for name in self.fields[tower]}, numbers, batch.timelines)

    def join_sides(self, row_count: int, *sides: FeatureBatch) -> FeatureBatch:
        """Merges sides into a batch with all features. Rows past a side's end, and features of no side, are empty."""
        empty = Bags(np.zeros(0, np.int64), np.zeros(1, np.int64), None, np.zeros(0, np.int32))
        side_bags = {name: bags for side in sides for name, bags in side.bags.items()}
        numbers = np.zeros((row_count, sum(self.layout.number_widths.values())), np.float32)
        for side in sides:
            numbers[: len(side)] += side.numbers
        bags = {name: side_bags.get(name, empty).padded(row_count) for name in self.layout.slot_counts}
        return FeatureBatch(bags, numbers, sides[0].timelines)

    def run_tower(self, tower: TowerName, embeddings: Tensor, numbers: Tensor, *histories: TimelineTensors) -> Tensor:
        """From embeddings [rows, slots, dim] and numbers to users [rows, vectors, dim], or to items [rows, dim]."""
        forward: Callable[..., Tensor] = self.model.encode_users if tower == "user" else self.model.encode_items
        return forward(*self.model.front(embeddings, numbers), *histories)

    @torch.no_grad()
    def vectors(
        self, tower: TowerName, side: FeatureBatch, forward: Callable[[TowerName, FeatureBatch], Tensor]
    ) -> Tensor:
        """Returns a side's vectors. It calls `forward` on slices of the rows, with the other features empty."""
        parts = (
            side[start : start + self.layout.scoring_batch_size]
            for start in range(0, len(side), self.layout.scoring_batch_size)
        )
        return torch.cat([forward(tower, self.join_sides(len(part), part)) for part in parts])

    def exported_vectors(self, run_forward: Callable[..., Tensor], tower: TowerName, side: FeatureBatch) -> Tensor:
        """Returns a side's vectors from an export's tables. Pass `Scorer.run_forward` as `run_forward`."""
        return self.vectors(tower, side, lambda tower, part: run_forward(part, partial(self.run_tower, tower)))
