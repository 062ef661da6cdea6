"""DSSM (Huang et al., 2013), trained with a sampled softmax: a vector for the user, one for the item, their cosine."""

from torch import Tensor

from trainer.models.inputs import Inputs
from trainer.models.retrieval.base import Contrast, TwoTowers


class DSSM(TwoTowers):
    def __init__(self, config: TwoTowers.Config, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        self.user_tower, self.item_tower = self.tower(self.user.width), self.tower(self.item.width)

    def users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.scaled(self.user_tower(self.user.flat(embeddings, numbers)))[:, None]

    def items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.scaled(self.item_tower(self.item.flat(embeddings, numbers)))

    def loss(self, embeddings: Tensor, numbers: Tensor, contrast: Contrast) -> Tensor:
        users, items = self.both(embeddings, numbers, contrast)
        return self.softmax_loss(users[:, 0], items, contrast)
