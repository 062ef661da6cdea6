"""DLRM (Naumov et al., 2019): dot products between all embeddings and a vector made of the numbers, then an MLP."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import combinations, product

import torch
from torch import Tensor

from trainer.kernels.dot_interaction import dot_interaction
from trainer.models.base import RankingModel, Sizes
from trainer.models.inputs import ModelInputs


class DLRM(RankingModel):
    """A bottom MLP over the numbers, the dot interaction, and a top MLP."""

    class Config(RankingModel.Config):
        dense_hidden: Sizes = (64,)

    pair_indices: Tensor

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        # The dot products learn from small embeddings, so the MLPs need no He initialisation.
        mlp = partial(self.mlp, he_init=False)
        self.bottom = mlp(inputs.numbers, *config.dense_hidden, inputs.dim) if inputs.numbers else None
        vector_count = inputs.fields + 1 if inputs.numbers else inputs.fields
        rows, columns = torch.triu_indices(vector_count, vector_count, offset=1)
        self.register_buffer("pair_indices", rows * vector_count + columns, persistent=False)
        # Unlike the paper's, the top MLP sees the embeddings too. With dot products alone, L2 draws them all to zero.
        self.top = mlp(vector_count * inputs.dim + len(rows), *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, fields, dim], [batch, numbers] -> [batch, outputs]"""
        dense = embeddings[:, :0] if self.bottom is None else self.bottom(numbers)[:, None]
        return self.top(dot_interaction(dense, embeddings, self.pair_indices))

    def input_columns(self, fields: Sequence[str], numbers: Sequence[str]) -> dict[str, Sequence[Hashable]]:
        """The top MLP has a column for each value of each vector, and then one for each pair of vectors."""
        vectors = ["[numbers]", *fields] if numbers else fields
        top_columns = [*product(vectors, range(self.table_dim)), *map(frozenset, combinations(vectors, 2))]
        return {"bottom.0.weight": numbers, "top.0.weight": top_columns}
