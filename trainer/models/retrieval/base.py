"""What all retrieval models have in common: a tower for users, one for items, and a score for any pair."""

from typing import Literal, Protocol

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from trainer.models.base import EmbeddingDim, RankingModel, Sizes
from trainer.models.inputs import FeatureGroup, ModelInputs, source_feature
from trainer.models.layers.mlp import Mlp


class ContrastiveBatch(Protocol):
    """A batch's users against its candidate items. The first rows of the inputs hold this rank's share of each."""

    @property
    def users(self) -> slice: ...

    @property
    def items(self) -> slice: ...

    @property
    def targets(self) -> Tensor:
        """[users]. Which candidate each chose."""

    @property
    def keys(self) -> Tensor:
        """[candidates]"""

    def offsets(self) -> Tensor:
        """[users, candidates], to add to the logits: -log Q, or -inf where a candidate is no negative for a user."""

    def of_all_ranks(self, own: Tensor) -> Tensor:
        """From a row for each of this rank's items to one for each candidate."""


class ResidualTower(nn.Module):
    """An MLP beside a linear path, so that it can be as plain as a matrix factorisation and learns as fast."""

    def __init__(self, width: int, deep: Mlp | None, dim: int) -> None:
        super().__init__()
        self.straight, self.deep = nn.Linear(width, dim), deep
        nn.init.orthogonal_(self.straight.weight)
        nn.init.normal_(self.straight.bias, std=0.01)  # a row without any value must have a direction too
        if deep:
            for weight in deep[-1].parameters():
                nn.init.zeros_(weight)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.deep:
            return self.straight(inputs)
        return self.straight(inputs) + self.deep(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


class RetrievalModel(RankingModel):
    class Config(RankingModel.Config):
        embedding_dim: EmbeddingDim = 64
        hidden: Sizes = (128,)
        output_dim: PositiveInt | None = None

        @property
        def dim(self) -> int:
            return self.output_dim or self.embedding_dim

    pairs_at_a_time = 2**24

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.user, self.item = self.user_group(inputs), inputs.group("item")

    def user_group(self, inputs: ModelInputs) -> FeatureGroup:
        return inputs.group("user")

    def tower(self, width: int) -> ResidualTower:
        hidden, dim = self.config.hidden, self.config.dim
        return ResidualTower(width, self.mlp(width, *hidden, outputs=dim) if hidden else None, dim)

    def users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, vectors, dim]"""
        raise NotImplementedError

    def items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, dim]"""
        raise NotImplementedError

    def paired(self, users: Tensor, items: Tensor) -> Tensor:
        """Each user's scores for items of its own, [batch, n, dim], as [batch, n]."""
        raise NotImplementedError

    def scores(self, users: Tensor, items: Tensor) -> Tensor:
        """Each user's for all of the items [n, dim]."""
        return self.paired(users, items.expand(len(users), -1, -1))

    def loss(self, embeddings: Tensor, numbers: Tensor, contrast: ContrastiveBatch) -> Tensor:
        """For each of this rank's users."""
        raise NotImplementedError

    def both(self, embeddings: Tensor, numbers: Tensor, contrast: ContrastiveBatch) -> tuple[Tensor, Tensor]:
        """This rank's users, and every rank's items."""
        users = self.users(embeddings[contrast.users], numbers[contrast.users])
        return users, contrast.of_all_ranks(self.items(embeddings[contrast.items], numbers[contrast.items]))

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """The score of each row's user for that row's item."""
        return self.paired(self.users(embeddings, numbers), self.items(embeddings, numbers)[:, None])


class TwoTowerModel(RetrievalModel):
    """Its score is the largest inner product of the item with a vector of the user's, which an index can search."""

    class Config(RetrievalModel.Config):
        similarity: Literal["cosine", "dot"] = "cosine"
        temperature: float = Field(0.15, gt=0)

    def scaled(self, vectors: Tensor) -> Tensor:
        return normalize(vectors, dim=-1, eps=1e-6) if self.config.similarity == "cosine" else vectors

    def paired(self, users: Tensor, items: Tensor) -> Tensor:
        return (users @ items.mT).amax(1)

    def scores(self, users: Tensor, items: Tensor) -> Tensor:
        return (users @ items.T).amax(1)

    def softmax_loss(self, users: Tensor, items: Tensor, contrast: ContrastiveBatch) -> Tensor:
        """For each user, who has one vector here."""
        with torch.autocast(users.device.type, enabled=False):
            logits = torch.addmm(contrast.offsets(), users.float() / self.config.temperature, items.float().T)
            return cross_entropy(logits, contrast.targets, reduction="none")


class HistorySplitter(nn.Module):
    """Parts the user's features into the sequence's vectors [batch, vectors, width] and the rest [batch, rest]."""

    def __init__(self, inputs: ModelInputs) -> None:
        super().__init__()
        own, owners = inputs.groups["user"], list(map(source_feature, inputs.field_names))
        counts = {name: owners.count(name) for name in own if inputs.features[name].stepped and name in owners}
        self.vectors = next(iter(counts.values()), 0)
        names = [name for name, count in counts.items() if count == self.vectors]
        self.sequence, self.others = (
            FeatureGroup(inputs, names),
            FeatureGroup(inputs, [n for n in own if n not in names]),
        )
        self.features, self.width, self.rest = len(names), len(names) * inputs.dim, self.others.width

    def forward(self, embeddings: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        steps = self.sequence(embeddings, numbers)[0].unflatten(1, (self.features, self.vectors))
        return steps.transpose(1, 2).flatten(2), self.others.flat(embeddings, numbers)
