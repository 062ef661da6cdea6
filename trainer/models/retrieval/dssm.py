"""DSSM (Huang et al., 2013), trained with a sampled softmax: a vector for the user, one for the item, their cosine."""

from torch import Tensor

from trainer.models.inputs import ModelInputs
from trainer.models.retrieval.base import ContrastiveBatch, TwoTowerModel


class DSSM(TwoTowerModel):
    def __init__(self, config: TwoTowerModel.Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.user_tower, self.item_tower = self.tower(self.user.width), self.tower(self.item.width)

    def users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.scaled(self.user_tower(self.user.flat(embeddings, numbers)))[:, None]

    def items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.scaled(self.item_tower(self.item.flat(embeddings, numbers)))

    def loss(self, embeddings: Tensor, numbers: Tensor, contrast: ContrastiveBatch) -> Tensor:
        users, items = self.both(embeddings, numbers, contrast)
        return self.softmax_loss(users[:, 0], items, contrast)
