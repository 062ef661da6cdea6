"""DLRM (Naumov et al., 2019): dot products between all embeddings and the numbers' own vector, then an MLP."""

from collections.abc import Hashable, Sequence
from itertools import combinations, product

import torch
from torch import Tensor

from trainer.kernels.dot_interaction import dot_interaction
from trainer.models.base import RankingModel, Sizes
from trainer.models.inputs import ModelInputs


class DLRM(RankingModel):
    class Config(RankingModel.Config):
        dense_hidden: Sizes = (64,)

    starts_as_he = False
    pairs: Tensor

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.bottom = self.mlp(inputs.numbers, *config.dense_hidden, inputs.dim) if inputs.numbers else None
        vectors = inputs.fields + bool(inputs.numbers)
        rows, columns = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", rows * vectors + columns, persistent=False)
        # Unlike the paper's, the top MLP sees the embeddings too. With dot products alone, L2 draws them all to zero.
        self.top = self.mlp(vectors * inputs.dim + len(rows), *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        first = embeddings[:, :0] if self.bottom is None else self.bottom(numbers)[:, None]
        return self.top(dot_interaction(first, embeddings, self.pairs))

    def input_columns(self, fields: Sequence[str], numbers: Sequence[str]) -> dict[str, Sequence[Hashable]]:
        vectors = ["[numbers]"] * bool(numbers) + list(fields)
        top = [*product(vectors, range(self.table_dim)), *map(frozenset, combinations(vectors, 2))]
        return {"bottom.0.weight": numbers, "top.0.weight": top}
