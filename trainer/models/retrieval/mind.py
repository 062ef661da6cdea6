"""MIND (Li et al., 2019): capsule routing splits a user's history into interests, each of which retrieves items."""

import torch
from pydantic import Field
from torch import Tensor

from features.runtime.errors import RecmillError
from trainer.models.inputs import ModelInputs
from trainer.models.retrieval.base import ContrastiveBatch, TwoTowerModel
from trainer.models.retrieval.layers import HistorySplitter


class MIND(TwoTowerModel):
    """Two towers, with a user vector for each interest. The routing is `CapsuleRouting`, in the input encoder."""

    class Config(TwoTowerModel.Config):
        """MIND (Li et al., 2019) is a retrieval model with a vector for each of a user's interests.

        An item's score is its best score over the interests. The interests are routed from a sequence of ids, which
        `retrieval.features` must include. Its default encoder is `capsules`, whose keys set the number of interests.

        ```yaml
        features:
          clicks: {type: history, input: item, by: user, where: click = 1, length: 20}
        catalogue: {item: item, features: [category]}
        retrieval: {user: user, features: [clicks]}
        model: {type: mind, encoder: {type: capsules, interests: 4}}
        ```
        """

        sharpness: float = Field(20, ge=0)
        """The inverse temperature of the label-aware attention. A high value trains only the nearest interest."""

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.splitter = HistorySplitter(inputs)
        if not self.splitter.vector_count:
            raise RecmillError(
                "mind needs a sequence of ids in retrieval.features, such as `{type: history, input: item, by: user}`."
            )
        self.user_tower = self.tower(self.splitter.history_width + self.splitter.profile_width)
        self.item_tower = self.tower(self.item_group.width)

    def encode_users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """Returns [batch, interests, dim]."""
        interests, profile = self.splitter(embeddings, numbers)
        # An interest that a short history leaves empty would be the same for every user, and would retrieve popular
        # items. So it becomes a copy of the first.
        interests = torch.where(interests.ne(0).any(2, keepdim=True), interests, interests[:, :1])
        profiles = profile[:, None].expand(-1, self.splitter.vector_count, -1)
        return self.normalize_if_cosine(self.user_tower(torch.cat([interests, profiles], 2)))

    def encode_items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """Returns [batch, dim]."""
        return self.normalize_if_cosine(self.item_tower(self.item_group.flat(embeddings, numbers)))

    def loss(self, embeddings: Tensor, numbers: Tensor, batch: ContrastiveBatch) -> Tensor:
        """[users]: the sampled softmax loss, with a user's interests mixed by their attention to the positive item."""
        interests, items = self.encode_batch(embeddings, numbers, batch)
        similarities = (items[batch.targets, None] @ interests.mT).detach()
        users = (similarities * self.config.sharpness).softmax(2) @ interests
        return self.softmax_loss(users[:, 0], items, batch)
