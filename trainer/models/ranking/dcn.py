"""Deep & Cross (Wang et al., 2017): each cross layer raises the degree of the inputs' products by one."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from trainer.models.base import RankingModel
from trainer.models.inputs import ModelInputs, flatten_inputs


class CrossLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights, self.bias = nn.Linear(width, 1, bias=False), nn.Parameter(torch.zeros(width))

    def forward(self, first: Tensor, crossed: Tensor) -> Tensor:
        return first * self.weights(crossed) + self.bias + crossed


class DCN(RankingModel):
    class Config(RankingModel.Config):
        cross_layers: PositiveInt = 3

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.cross = nn.ModuleList(CrossLayer(inputs.width) for _ in range(config.cross_layers))
        self.deep = self.mlp(inputs.width, *config.hidden)
        self.head = nn.Linear(inputs.width + self.deep.width, inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        crossed = first = flatten_inputs(embeddings, numbers)
        for layer in self.cross:
            crossed = layer(first, crossed)
        return self.head(torch.cat([crossed, self.deep(first)], 1))
