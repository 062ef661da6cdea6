"""DeepFM (Guo et al., 2017): a factorization machine and an MLP over the same embeddings."""

from collections.abc import Hashable, Sequence
from itertools import product

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from trainer.kernels.factorization import factorized
from trainer.layers.mlp import logit_mlp
from trainer.models.base import Inputs, RankingModel


class DeepFM(RankingModel):
    class Config(RankingModel.Config):
        hidden: tuple[PositiveInt, ...] = (64, 32)

    def __init__(self, config: Config, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        self.dim = config.embedding_dim
        # An id's first-order weight follows its vector in the same row, which saves a second lookup.
        # Three unused columns keep the row a multiple of 4.
        self.table_dim = self.dim + 4
        self.number_weights = nn.Parameter(torch.zeros(inputs.numbers))
        self.deep = logit_mlp(inputs.fields * self.dim + inputs.numbers, config.hidden)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        machine, flat = factorized(embeddings, numbers, self.dim)
        return machine + numbers @ self.number_weights + self.deep(flat)

    def input_columns(self, fields: Sequence[str], numbers: Sequence[str]) -> dict[str, Sequence[Hashable]]:
        return {"number_weights": numbers, "deep.0.weight": [*product(fields, range(self.dim)), *numbers]}
