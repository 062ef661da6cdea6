"""WuKong (Zhang et al., 2024): stacked factorization machines, each of which doubles the order of interactions."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from trainer.models.base import NORM_EPSILON, RankingModel, Sizes
from trainer.models.inputs import ModelInputs
from trainer.models.layers.mlp import Mlp


class WuKongLayer(nn.Module):
    """[batch, vectors, dim] to [batch, fm_vectors + linear_vectors, dim]."""

    def __init__(self, config: "WuKong.Config", vectors: int) -> None:
        super().__init__()
        dim, outputs, self.dim = config.embedding_dim, config.fm_vectors + config.linear_vectors, config.embedding_dim
        self.compress = nn.Linear(vectors, config.rank, bias=False)
        self.fm = nn.Sequential(
            nn.LayerNorm(vectors * config.rank, eps=NORM_EPSILON),
            Mlp(vectors * config.rank, *config.fm_hidden, outputs=config.fm_vectors * dim),
        )
        self.linear = nn.Linear(vectors, config.linear_vectors, bias=False)
        self.residual = nn.Identity() if vectors == outputs else nn.Linear(vectors, outputs, bias=False)
        self.norm = nn.LayerNorm(dim, eps=NORM_EPSILON)

    def forward(self, vectors: Tensor) -> Tensor:
        dots = vectors @ self.compress(vectors.mT)  # X (Xᵀ Y): all pairs' dot products, at low rank
        both = torch.cat([self.fm(dots.flatten(1)).unflatten(1, (-1, self.dim)), self.linear(vectors.mT).mT], 1)
        return self.norm(both + self.residual(vectors.mT).mT)


class WuKong(RankingModel):
    class Config(RankingModel.Config):
        layers: PositiveInt = 2
        fm_vectors: PositiveInt = 4
        linear_vectors: PositiveInt = 12
        rank: PositiveInt = 8
        fm_hidden: Sizes = (64,)
        dense_hidden: Sizes = (64,)

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.bottom = self.mlp(inputs.numbers, *config.dense_hidden, outputs=inputs.dim) if inputs.numbers else None
        first, later = inputs.fields + bool(inputs.numbers), config.fm_vectors + config.linear_vectors
        self.layers = nn.Sequential(*(WuKongLayer(config, later if n else first) for n in range(config.layers)))
        self.top = self.mlp(later * inputs.dim, *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        vectors = embeddings if self.bottom is None else torch.cat([self.bottom(numbers)[:, None], embeddings], 1)
        return self.top(self.layers(vectors).flatten(1))
