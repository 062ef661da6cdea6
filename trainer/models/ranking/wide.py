"""The linear part of Wide & Deep, DeepFM and xDeepFM."""

import torch
from torch import Tensor, nn

from trainer.models.inputs import ModelInputs


class Wide(nn.Module):
    """A linear model of the group `wide`. Each table row is [embedding, one linear weight for each output]."""

    def __init__(self, inputs: ModelInputs) -> None:
        super().__init__()
        self.group = inputs.group("wide")
        self.id_weight_columns = slice(inputs.dim, inputs.dim + inputs.outputs)
        self.weight = nn.Parameter(torch.zeros(inputs.outputs, self.group.numbers))

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, fields, table_dim], [batch, numbers] -> [batch, outputs]"""
        id_weights, numbers = self.group(embeddings[:, :, self.id_weight_columns], numbers)
        return id_weights.sum(1) + numbers @ self.weight.T
