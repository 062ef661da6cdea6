"""The Dual Augmented Two-tower model (Yu et al., 2021), with its adaptive mimic mechanism.

Each tower also reads an augmented vector, which learns to mimic the other tower's output for its positive pairs. Those
vectors follow the embeddings in the same rows of the tables, which saves a lookup.
"""

import torch
from pydantic import Field
from torch import Tensor

from features.runtime.errors import RecmillError
from trainer.models.inputs import FeatureGroup, ModelInputs
from trainer.models.retrieval.base import ContrastiveBatch, TwoTowerModel


class DAT(TwoTowerModel):
    class Config(TwoTowerModel.Config):
        user_mimic: float = Field(0.5, ge=0)
        item_mimic: float = Field(0.5, ge=0)

    @classmethod
    def extra_columns(cls, config: Config, outputs: int) -> int:
        return config.dim

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.user_ids, self.item_ids = _augmenting(inputs, "user"), _augmenting(inputs, "item")
        self.user_tower, self.item_tower = (self.tower(own.width + config.dim) for own in (self.user, self.item))

    def _augmented(self, ids: FeatureGroup, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return ids(embeddings, numbers)[0][:, :, ids.dim : ids.dim + self.config.dim].sum(1)

    def users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        parts = self.user.flat(embeddings, numbers), self._augmented(self.user_ids, embeddings, numbers).detach()
        return self.scaled(self.user_tower(torch.cat(parts, 1)))[:, None]

    def items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        parts = self.item.flat(embeddings, numbers), self._augmented(self.item_ids, embeddings, numbers).detach()
        return self.scaled(self.item_tower(torch.cat(parts, 1)))

    def loss(self, embeddings: Tensor, numbers: Tensor, contrast: ContrastiveBatch) -> Tensor:
        users, items = self.both(embeddings, numbers, contrast)
        of_users = self._augmented(self.user_ids, embeddings, numbers)[contrast.users]
        of_items = contrast.of_all_ranks(self._augmented(self.item_ids, embeddings, numbers)[contrast.items])
        mimicry = self.config.user_mimic * (of_users - items[contrast.targets].detach()).square().sum(1)
        mimicry += self.config.item_mimic * (of_items[contrast.targets] - users[:, 0].detach()).square().sum(1)
        return self.softmax_loss(users[:, 0], items, contrast) + mimicry


def _augmenting(inputs: ModelInputs, tower: str) -> FeatureGroup:
    """By default the tower's first id that is no sequence, since a history's rows are the items' own."""
    own = inputs.groups[tower]
    ids = [name for name in own if inputs.features[name].table_rows and not inputs.features[name].is_sequence]
    chosen = inputs.groups.get(f"{tower}_augment", ids[:1])
    if not chosen or not set(chosen) <= set(ids):
        raise RecmillError(f"model.groups.{tower}_augment: dat needs ids of the {tower}'s tower that are no sequence.")
    return inputs.group(f"{tower}_augment", chosen)
