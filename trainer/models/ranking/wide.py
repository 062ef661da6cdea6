"""The linear part of a model."""

import torch
from torch import Tensor, nn

from trainer.models.inputs import ModelInputs


class Wide(nn.Module):
    """The sum of the group `wide`'s first-order weights, which follow each id's vector: [batch, outputs]."""

    def __init__(self, inputs: ModelInputs) -> None:
        super().__init__()
        self.group, self.columns = inputs.group("wide"), slice(inputs.dim, inputs.dim + inputs.outputs)
        self.weight = nn.Parameter(torch.zeros(inputs.outputs, self.group.numbers))

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        weights, numbers = self.group(embeddings[:, :, self.columns], numbers)
        return weights.sum(1) + numbers @ self.weight.T
