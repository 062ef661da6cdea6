"""MIND (Li et al., 2019): routing parts a user's history into interests, each of which retrieves items of its own.

The routing is `trainer.layers.sequences.Capsules`, which this model has by default.
"""

import torch
from pydantic import Field
from torch import Tensor

from features.runtime.errors import RecmillError
from trainer.models.inputs import ModelInputs
from trainer.models.retrieval.base import ContrastiveBatch, HistorySplitter, TwoTowerModel


class MIND(TwoTowerModel):
    class Config(TwoTowerModel.Config):
        sharpness: float = Field(20, ge=0)
        """Of the label-aware attention, by which the interest that is nearest to the item learns from it."""

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.parts = HistorySplitter(inputs)
        if not self.parts.vectors:
            raise RecmillError(
                "mind needs a sequence of ids in retrieval.features, such as `{type: history, input: item, by: user}`."
            )
        self.user_tower = self.tower(self.parts.width + self.parts.rest)
        self.item_tower = self.tower(self.item.width)

    def users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        interests, profile = self.parts(embeddings, numbers)
        # One that a short history leaves empty would be the same for everybody, and would win with popular items.
        interests = torch.where(interests.ne(0).any(2, keepdim=True), interests, interests[:, :1])
        return self.scaled(
            self.user_tower(torch.cat([interests, profile[:, None].expand(-1, self.parts.vectors, -1)], 2))
        )

    def items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.scaled(self.item_tower(self.item.flat(embeddings, numbers)))

    def loss(self, embeddings: Tensor, numbers: Tensor, contrast: ContrastiveBatch) -> Tensor:
        interests, items = self.both(embeddings, numbers, contrast)
        nearness = (items[contrast.targets, None] @ interests.mT).detach()
        return self.softmax_loss(((nearness * self.config.sharpness).softmax(2) @ interests)[:, 0], items, contrast)
