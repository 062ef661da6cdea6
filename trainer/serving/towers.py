"""The two sides of a retrieval model's inputs, in training and in serving alike.

Users and items have no feature in common. So one row of inputs can hold any user beside any item, and the tables and
the model's front work on it as on a ranker's row.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from features.config.feature_set import FeatureSet
from trainer.batch.bags import Bags
from trainer.batch.columns import FeatureColumns, KeyMaps, read_bags, read_numbers, stack_numbers
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.config.sections.model import ModelSpec
from trainer.config.sequences import members
from trainer.config.towers import TOWERS
from trainer.models.base import RankingModel
from trainer.models.retrieval.base import RetrievalModel
from trainer.serving.stored import Export

Tower = Literal["user", "item"]


class Towers:
    """A side's `Examples` have its own bags alone, and zeros for the numbers of other features."""

    def __init__(self, model: RetrievalModel, spec: ModelSpec, features: FeatureSet) -> None:
        self.model, self.features, self.layout = model, features, model.front.layout
        self.names = {tower: members(spec.groups[tower], spec, features) for tower in TOWERS}
        self.fields = {
            tower: [name for name in self.layout.slot_counts if name in own] for tower, own in self.names.items()
        }
        owners = [name for name, width in self.layout.number_widths.items() for _ in range(width)]
        self._own_numbers = {tower: np.array([n in own for n in owners], bool) for tower, own in self.names.items()}

    @classmethod
    def of(cls, model: RankingModel, export: Export) -> "Towers":
        assert isinstance(model, RetrievalModel)
        return cls(model, export.model, export.features)

    def examples(self, tower: Tower, stored: FeatureColumns, maps: KeyMaps, rows: int) -> FeatureBatch:
        features, own, widths = self.features, self.names[tower], self.layout.number_widths
        bags = {
            name: read_bags(stored, name, features.features[name], maps.get(features.table_of(name)))
            for name in self.fields[tower]
        }
        numbers = {n: read_numbers(stored[n], features.features[n]) if n in own else np.zeros(1) for n in widths}
        timelines = {name: stored[name] for name in features.timelines if tower == "user"}
        return FeatureBatch(bags, stack_numbers(numbers, widths, rows), timelines)

    def side_of(self, tower: Tower, whole: FeatureBatch) -> FeatureBatch:
        numbers = np.where(self._own_numbers[tower], whole.numbers, np.float32(0))
        return FeatureBatch({name: whole.bags[name] for name in self.fields[tower]}, numbers, whole.timelines)

    def zipped(self, rows: int, *sides: FeatureBatch) -> FeatureBatch:
        """Whole rows. Those past a side's end, and the features of neither, are empty."""
        empty = Bags(np.zeros(0, np.int64), np.zeros(1, np.int64), None, np.zeros(0, np.int32))
        bags = {name: own for side in sides for name, own in side.bags.items()}
        numbers = np.zeros((rows, sum(self.layout.number_widths.values())), np.float32)
        for side in sides:
            numbers[: len(side)] += side.numbers
        bags = {name: bags.get(name, empty).padded(rows) for name in self.layout.slot_counts}
        return FeatureBatch(bags, numbers, sides[0].timelines)

    def of_inputs(self, tower: Tower, embeddings: Tensor, numbers: Tensor, *histories: TimelineTensors) -> Tensor:
        of_tower: Callable[..., Tensor] = self.model.users if tower == "user" else self.model.items
        return of_tower(*self.model.front(embeddings, numbers), *histories)

    @torch.no_grad()
    def vectors(
        self, tower: Tower, side: FeatureBatch, of_whole_rows: Callable[[Tower, FeatureBatch], Tensor]
    ) -> Tensor:
        parts = (
            side[start : start + self.layout.scoring_batch_size]
            for start in range(0, len(side), self.layout.scoring_batch_size)
        )
        return torch.cat([of_whole_rows(tower, self.zipped(len(own), own)) for own in parts])

    def exported(self, computed: Callable[..., Tensor], tower: Tower, side: FeatureBatch) -> Tensor:
        """`computed` is a `Scorer`'s."""
        return self.vectors(tower, side, lambda tower, rows: computed(rows, partial(self.of_inputs, tower)))
